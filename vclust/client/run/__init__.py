"""Running one command in ranks, with its streams."""
