"""How a backend finds this user's jobs, and follows them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from ...jobs.record import Job
from ...model.errors import Unreachable


class Tracker(ABC):
    @property
    @abstractmethod
    def here(self) -> str:
        """The name under which the store has the jobs of this host's scheduler."""

    @abstractmethod
    def recorded(self, job_id: str) -> Job | None:
        """Without asking the scheduler."""

    @abstractmethod
    def on_record(self) -> list[Job]: ...

    @abstractmethod
    def reread(self, job: Job) -> Job: ...

    @abstractmethod
    def current(self, job: Job) -> tuple[Job, bool]:
        """The job as it is now, and whether the scheduler has let go of it. Raise Unreachable."""

    @abstractmethod
    def listing(self, ended: bool) -> list[Job]:
        """Raise Unreachable."""

    def follow(self, job: Job, timeout: float | None) -> Iterator[tuple[Job, bool]]:
        """As `current`, again and again until the timeout.

        Neither a scheduler nor NFS has an event for this. The longer nothing changes, the less
        often it asks: the record at least each second, and the scheduler at least each half minute.
        """
        with self._asking(job) as current:
            changed = due = begun = time.monotonic()
            record = self.reread(job)
            while True:
                if replace(latest := self.reread(job), tasks=record.tasks) != record:
                    changed, due = time.monotonic(), 0
                record = latest  # its tasks may differ even so
                quiet = time.monotonic() - changed
                if time.monotonic() >= due:
                    try:
                        yield current(record)
                    except Unreachable:
                        yield record, record.state.ended
                    due = time.monotonic() + min(max(0.2, quiet / 3), 30)
                left = begun + timeout - time.monotonic() if timeout is not None else 1
                if left <= 0:
                    return
                time.sleep(min(max(0.03, quiet / 20), 1, left))

    def _asking(self, job: Job) -> AbstractContextManager[Callable[[Job], tuple[Job, bool]]]:
        """`current`, for one job and many calls."""
        return nullcontext(self.current)
