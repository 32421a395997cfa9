"""Writing an ext4 disk from a tree of files, without root and without unpacking it on the host.

No program that does this is on every supported distribution.
"""
