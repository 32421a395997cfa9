"""What the backends that have a scheduler share."""
