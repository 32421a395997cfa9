"""What a caller does from outside a cluster. The command line and the Python API share it."""
