"""What the agent does for a service of a Compose file."""
