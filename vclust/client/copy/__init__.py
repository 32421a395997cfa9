"""Copying files between this host and VMs."""
