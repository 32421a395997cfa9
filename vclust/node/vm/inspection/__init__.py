"""What a node agent does for `--gdb` and `vm dump|monitor|display`. It is loaded on first use."""
