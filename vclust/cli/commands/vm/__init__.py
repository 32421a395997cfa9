"""`vm`, `snapshot`, `rewind` and `top`."""
