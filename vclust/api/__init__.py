"""What the command line and the Python interface are built on. Only `vclust.__all__` is public.

Nothing here prints, exits or installs a signal handler.
"""
