"""The processes of commands: starting them, following them, and ending all that they start."""
