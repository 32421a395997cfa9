"""A job's record and directory, and the clean-up after a crash."""
