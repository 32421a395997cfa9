"""The backend for Grid Engine and PBS: DRMAA to submit a job, and its host file within it."""
