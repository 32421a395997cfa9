"""Saves a running VM: its disk as an image, or all of it in a checkpoint."""
