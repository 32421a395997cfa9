"""What a node agent does for `--gdb`, `vm dump` and `vm monitor`. It is loaded on first use."""
