"""Configuration files, read into frozen structures."""
