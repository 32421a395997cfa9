"""`Network`: a cluster's network faults."""

from ...client.jobs import Jobs
from ...jobs.record import Job


class Network:
    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs, self._job = jobs, job
