"""Tasks as their logs have them, with no queue to ask."""

import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.task import MAX_ID, Choice
from ...protocol.task_calls import TaskInfo
from ...system.debug_log import ignored
from ...tasks.log import read_history
from ...tasks.store import TaskStore
from ...tasks.task import Task, no_such_ids, no_such_name, tally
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
        return map(Task.describe, self._choose(choice))

    def count(self, choice: Choice) -> dict[str, int]:
        return tally(self._choose(choice))

    def _choose(self, choice: Choice) -> Iterator[Task]:
        """The chosen tasks by id. Raise UsageError at once if an id or a name fits none."""
        for first, last in choice.spans or ():
            if not any(self._between(first, last)):
                raise no_such_ids(first, last)
        if choice.name is not None and not any(self._named(choice)):
            raise no_such_name(choice.name)
        return (it for it in self._named(choice) if not choice.states or it.state in choice.states)

    def _named(self, choice: Choice) -> Iterator[Task]:
        done = -1  # spans may overlap
        for first, last in [(0, MAX_ID)] if choice.spans is None else sorted(choice.spans):
            found = self._between(max(first, done + 1), last)
            yield from (task for task in found if choice.name in (None, task.name))
            done = max(done, last)

    def _between(self, first: int, last: int) -> Iterator[Task]:
        key = attrgetter("id")
        tasks = heapq.merge(*(store.values(first, last) for store in self._stores), key=key)
        taken = (task for task in tasks if task.taken_at is not None or not self._is_of_job)
        for _, same in itertools.groupby(taken, key):
            yield sorted(same, key=lambda task: task.taken_at or 0)[-1]
