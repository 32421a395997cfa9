"""A cluster's private network on one host."""
