"""All that runs as root for users: the setup helper and the munge broker."""
