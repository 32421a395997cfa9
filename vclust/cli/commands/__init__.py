"""The commands, with a module for each family."""
