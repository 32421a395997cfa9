"""Tasks as their logs have them, with no queue to ask."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..batch.job_dir import JobDirectory
from ..model.errors import UsageError
from ..model.job import Job
from ..model.task import Choice
from ..tasks.log import History, last_holder
from ..tasks.shelf import listed_logs
from ..tasks.task import Task, choose, tally
from .jobs import Jobs


def _holder(jobs: Jobs, holder: tuple[str, str] | None) -> Job | None:
    """The job that is still writing a log."""
    with suppress(UsageError):
        job = jobs.select(holder[0]) if holder else None
        if holder and job and job.cluster == holder[1] and not job.state.ended:
            return job
    return None


def check_free(jobs: Jobs, job: Job, path: str) -> None:
    """Two jobs on one log would run its tasks twice."""
    other = _holder(jobs, last_holder(path)) if os.path.isfile(path) else None
    if other and other.cluster != job.cluster:
        raise UsageError(f"job {other.label} is using {path}. Resume it when that job has ended.")


class Logs:
    def __init__(self, jobs: Jobs, paths: Iterable[str]) -> None:
        self._tasks: dict[int, Task] = {}
        for history in map(History.read, paths):
            if not _holder(jobs, history.holder):
                history.settle()
            self._tasks |= history.tasks

    @classmethod
    def of_job(cls, jobs: Jobs, directory: JobDirectory) -> "Logs":
        return cls(jobs, listed_logs(directory))

    def describe(self, choice: Choice) -> list[dict[str, Any]]:
        return [task.describe() for task in choose(self._tasks, choice)]

    def count(self, choice: Choice) -> dict[str, int]:
        return tally(choose(self._tasks, choice))
