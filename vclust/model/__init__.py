"""Definitions, requests, placements, states and errors. No I/O."""
