"""Checks of a host, each with the fix for what it finds."""
