"""What the agent sets up in a VM: its identity, names, account and mounts."""
