"""What runs in ranks: commands, tasks and services."""
