"""A launcher's part in checkpoints: it takes one up, and writes new ones."""
