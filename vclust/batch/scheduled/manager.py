"""Finds and follows a user's jobs under any scheduler."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.directory import JobDirectory
from ...jobs.reconcile import Observation, SchedulerView, reconcile
from ...jobs.record import Job
from ...jobs.store import LinkedStore
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.hosts.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ..manager import BatchManager


class Standing(NamedTuple):
    """A job as it is now, and whether it has ended and its scheduler has let go of it."""

    job: Job
    is_released: bool


def settle(record: Job, view: SchedulerView | None, may_note: bool = True) -> Job:
    """Reconcile a job with its scheduler. An end is noted, since that forgets it within minutes."""
    job = reconcile(record, Observation(view))
    if may_note and job.state.ended and not record.state.ended:
        JobDirectory.of(job).write_outcome(job)
    return job


class ScheduledManager(BatchManager):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.store = LinkedStore(settings.job_dir / self.name)

    @property
    @abstractmethod
    def here(self) -> str:
        """The name under which the store has the jobs of this host's scheduler."""

    @abstractmethod
    def record_of(self, job_id: str) -> Job | None:
        """Find a job without asking the scheduler."""

    def present_cluster(self) -> str:
        """The name of the scheduler whose job this process is in."""
        return self.here

    def placed_in(self, cluster: str, job: Job) -> Job:
        """The job as one of the scheduler with that name."""
        return job.noting(cluster=cluster)

    def note_end(self, job: Job) -> None:
        """Record a job's end, if its scheduler shows that it has ended."""
        self.current(job)

    def check(self, request: Request) -> None:
        super().check(request)
        if request.core_set is not None:
            raise UsageError("--core-set is for the local backend; a scheduler chooses the cores.")

    def find(self, job_id: str) -> Job | None:
        job = self.record_of(job_id)
        if job and job.state is not State.RUNNING:  # for that, `run` need not ask the scheduler
            with ignored(Unreachable):
                return self.current(job)
        return job

    def recorded(self) -> list[Job]:
        return [job for job in self.store.everything() if not job.state.ended]

    def jobs(self, ended: bool = False, reporter: Reporter | None = None) -> list[Job]:
        try:
            jobs = self._listing(ended)
        except Unreachable as error:
            if reporter:
                reporter.notice(f"states are unknown, so these are the jobs' last records: {error}")
            jobs = self._records()
        for job in jobs:
            if reporter and job.holding_message:
                reporter.notice(job.holding_message)
        return [job for job in jobs if ended or not job.state.ended]

    def current(self, job: Job) -> Job:
        return self._standing(job).job

    def await_start(self, job: Job, reporter: Reporter) -> Job:
        reason = ""
        for job, _ in self._follow(job, None):  # noqa: B020
            if job.state is State.PENDING and job.reason not in ("", reason):
                reporter.notice(f"job {job.label} is pending: {(reason := job.reason)}")
            if job.state.ended or job.started_at:
                break
            reporter.progress(f"job {job.label} is {job.state}")
        for text in self.directory(job).notices.read() or ():
            reporter.notice(text)
        return job

    @abstractmethod
    def _records(self) -> list[Job]:
        """All jobs of this host's scheduler that are on record."""

    @abstractmethod
    def _reread(self, job: Job) -> Job: ...

    @abstractmethod
    def _standing(self, job: Job) -> Standing:
        """Ask the scheduler about one job. Raise Unreachable."""

    @abstractmethod
    def _listing(self, ended: bool) -> list[Job]:
        """Ask the scheduler about all jobs. Without `ended`, it may omit those that have."""

    def _asking(self, job: Job) -> AbstractContextManager[Callable[[Job], Standing]]:
        """Give `_standing`, for one job and many calls."""
        return nullcontext(self._standing)

    def _placement_of(self, job: Job) -> Placement | None:
        with ignored(VclustError):  # an array has none, nor has a job that ended in the queue
            return super()._placement_of(job) if job.placed_host else None
        return None

    def _await_release(self, job: Job, timeout: float | None) -> Job:
        for latest, is_released in self._follow(job, timeout):
            if is_released:
                return latest
        raise TimeoutError

    def _follow(self, job: Job, timeout: float | None) -> Iterator[Standing]:
        """Yield the job's standing again and again, until the timeout.

        Neither a scheduler nor NFS has an event for this. The longer nothing changes, the less
        often it asks: the record at least each second, and the scheduler at least each half minute.
        """
        with self._asking(job) as standing:
            changed = due = begun = time.monotonic()
            record = self._reread(job)
            while True:
                if replace(latest := self._reread(job), tasks=record.tasks) != record:
                    changed, due = time.monotonic(), 0
                record = latest  # its tasks may differ even so
                quiet = time.monotonic() - changed
                if time.monotonic() >= due:
                    try:
                        yield standing(record)
                    except Unreachable:
                        yield Standing(record, record.state.ended)
                    due = time.monotonic() + min(max(0.2, quiet / 3), 30)
                left = begun + timeout - time.monotonic() if timeout is not None else 1
                if left <= 0:
                    return
                time.sleep(min(max(0.03, quiet / 20), 1, left))
