"""A job's record and directory, their reconciliation, and the clean-up after a crash."""
