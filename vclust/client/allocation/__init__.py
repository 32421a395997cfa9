"""Starting a cluster: checks, and the ways to run its launcher."""
