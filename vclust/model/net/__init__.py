"""Network faults, and the units that they are written in."""
