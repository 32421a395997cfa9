"""Runs the service that a Compose file gives a VM."""
