"""Building the `tiny` image, and the runtime that other guests get their agent from."""
