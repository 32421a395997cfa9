"""Checkpoints as they are stored: their files, the work that they hold, and whose they are."""
