"""Snapshots of a host's VMs, and rewinding to them."""
