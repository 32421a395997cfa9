"""The ways in which a VM boots."""
