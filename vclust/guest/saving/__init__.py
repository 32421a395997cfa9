"""What a guest does before a checkpoint."""
