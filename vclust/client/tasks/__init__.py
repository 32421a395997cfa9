"""Submitting tasks, and asking the queue or the logs about them."""
