"""Stored images, the cache, and the leases that keep them while jobs use them."""
