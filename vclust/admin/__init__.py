"""Setting up a site, and checking a host."""
