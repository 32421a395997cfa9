"""Turns Compose files into a request."""
