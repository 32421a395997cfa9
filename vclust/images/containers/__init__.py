"""Container images: recognising, pulling and checking them, and making a disk of one.

An image is untrusted. None of its files is ever made on the host.
"""
