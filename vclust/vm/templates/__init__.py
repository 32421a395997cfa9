"""Turns templates, as their files have them, into sizes for a backend and specs for hosts."""
