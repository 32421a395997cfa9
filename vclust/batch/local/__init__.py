"""The backend that runs every rank on this machine."""
