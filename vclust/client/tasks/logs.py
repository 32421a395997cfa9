"""Tasks as their logs have them, with no queue to ask."""

import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.tasks.ids import Choice
from ...protocol.task_calls import TaskInfo
from ...system.debug_log import ignored
from ...tasks.log import read_history
from ...tasks.store import TaskStore
from ...tasks.task import Task, choose, tally
from ..jobs import Jobs


def living(jobs: Jobs, holder: Sequence[str] | None) -> Job | None:
    """The job that a log names as its holder, if that still runs."""
    with ignored(UsageError):
        job = jobs.select(holder[0]) if holder else None
        if holder and job and job.cluster == holder[1] and not job.state.ended:
            return job
    return None


class Logs:
    """The tasks of some logs. With `is_of_job`, only those that the job has taken count."""

    def __init__(self, stores: Sequence[TaskStore], is_of_job: bool) -> None:
        self._stores = stores
        self._is_of_job = is_of_job

    @classmethod
    def of_file(cls, jobs: Jobs, path: str) -> "Logs":
        history = read_history(path)
        if not living(jobs, history.holder):
            history.settle()
        return cls([history.tasks], is_of_job=False)

    @classmethod
    def of_job(cls, job: Job, directory: JobDirectory) -> "Logs":
        """A job's tasks as it left them. An id means the last task that took it."""
        stores = []
        for path in directory.task_logs.read() or ():
            history = read_history(path, job.cluster) if os.path.exists(path) else None
            if not history or not history.has_met:
                raise UsageError(
                    f"{path}, a task log of job {job.label}, has been removed or replaced.",
                    "Read any other with --log FILE.",
                )
            history.settle()
            stores.append(history.tasks)
        return cls(stores, is_of_job=True)

    def describe(self, choice: Choice) -> Iterator[TaskInfo]:
        return map(Task.describe, choose(self._between, choice))

    def count(self, choice: Choice) -> dict[str, int]:
        return tally(choose(self._between, choice))

    def _between(self, first: int, last: int) -> Iterator[Task]:
        key = attrgetter("id")
        tasks = heapq.merge(*(store.values(first, last) for store in self._stores), key=key)
        taken = (task for task in tasks if task.taken_at is not None or not self._is_of_job)
        for _, same in itertools.groupby(taken, key):
            yield sorted(same, key=lambda task: task.taken_at or 0)[-1]
