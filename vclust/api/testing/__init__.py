"""The part of the Python interface that tests use: handles on VMs, faults and fixtures."""
