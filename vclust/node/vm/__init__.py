"""A rank's VM, from its boot to its shutdown."""
