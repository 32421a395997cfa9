"""Tasks as their logs have them, with no queue to ask."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..batch.job_dir import JobDirectory
from ..model.errors import UsageError
from ..model.job import Job
from ..model.task import Choice
from ..tasks.log import History
from ..tasks.shelf import listed_logs
from ..tasks.task import Task, choose, tally
from .jobs import Jobs


def living(jobs: Jobs, holder: Sequence[str] | None) -> Job | None:
    """The job that a log names as its holder, if that still runs."""
    with suppress(UsageError):
        job = jobs.select(holder[0]) if holder else None
        if holder and job and job.cluster == holder[1] and not job.state.ended:
            return job
    return None


class Logs:
    def __init__(self, tasks: dict[int, Task]) -> None:
        self._tasks = tasks

    @classmethod
    def of_file(cls, jobs: Jobs, path: str) -> "Logs":
        history = History.read(path)
        if not living(jobs, history.holder):
            history.settle()
        return cls(history.tasks)

    @classmethod
    def of_job(cls, job: Job, directory: JobDirectory) -> "Logs":
        """As it left them. A log may have more, and an id means the last task that took it."""
        taken: list[tuple[float, Task]] = []
        for path in listed_logs(directory):
            history = History.read(path, job.cluster) if os.path.exists(path) else None
            if not history or not history.has_met:
                raise UsageError(
                    f"{path}, a task log of job {job.label}, has been removed or replaced. Read "
                    "any other with --log FILE."
                )
            history.settle()
            taken += ((since, history.tasks[it]) for it, since in history.taken.items())
        return cls({task.id: task for _, task in sorted(taken, key=lambda pair: pair[0])})

    def describe(self, choice: Choice) -> list[dict[str, Any]]:
        return [task.describe() for task in choose(self._tasks, choice)]

    def count(self, choice: Choice) -> dict[str, int]:
        return tally(choose(self._tasks, choice))
