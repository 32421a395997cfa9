"""Finds out whether a connection to a launcher was lost because its job has ended."""

import time
from contextlib import suppress

from ..jobs.record import Job
from ..model.states import State
from .jobs import Jobs

_PAUSE_SECONDS = 1


def ended(jobs: Jobs, job: Job, at_once: bool = False) -> Job | None:
    """The ended job, or None. Its record may take a moment to say so."""
    for pause in [0] if at_once else [0, _PAUSE_SECONDS]:
        time.sleep(pause)
        record = jobs.directory(job).read()
        is_ending = record and (record.state is State.ENDING or record.state.ended)
        with suppress(TimeoutError):
            return jobs.wait(job, jobs.release_seconds if is_ending else 0)
    return None
