"""A host's part of a cluster's networks: the switch, its trunks, taps, and NAT."""
