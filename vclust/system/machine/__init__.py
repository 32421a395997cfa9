"""This host's CPUs and memory, and how much of the host a process may use."""
