"""Carriers: child processes that hold the TLS connections for which their parent has no files."""
