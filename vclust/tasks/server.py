"""The task queue as its launcher sees it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from ..jobs.record import Job
from ..model.errors import VclustError
from ..model.hosts.placement import Placement
from .client_session import ClientSession
from .queue import Queue
from .submission import Submissions
from .task import Task

_COUNTS_SECONDS = 5  # between two writes to etcd
_CLOSE_SECONDS = 30


class TaskServer:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        slots: Sequence[int],
        default_log: str,
        on_open: Callable[[str, int], None],
        on_counts: Callable[[Mapping[str, int]], None],
        on_notice: Callable[[str], None],
    ) -> None:
        self._on_counts = on_counts
        self._on_notice = on_notice
        self.queue = Queue(placement, slots)
        self.submissions = Submissions(self.queue, job, placement, default_log, on_open, on_notice)
        self._is_saved = False
        self.unfinished = 0  # once it is closed: the tasks that the job's end has cut short
        self._next_counts = 0.0
        self._are_counts_due = False
        self.queue.listeners.add(self._on_change)

    def open_session(self, drain: Callable[[], Awaitable[None]]) -> ClientSession:
        return ClientSession(self.queue, self.submissions, drain)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """A block in which no task is accepted, and none starts."""
        async with self.submissions.turn:
            self.queue.is_held = True
            try:
                yield
            finally:
                self.queue.is_held = False
                self.queue.dispatch()

    def retire(self) -> None:
        """Note that a checkpoint has the tasks, so that the job's end does not end them."""
        self._is_saved = True
        self.queue.retire()

    async def close(self) -> None:
        await asyncio.wait([asyncio.create_task(self._close())], timeout=_CLOSE_SECONDS)

    async def _close(self) -> None:
        async with self.submissions.turn:
            unfinished = [] if self._is_saved else self.queue.close()
            self.unfinished = len(unfinished)
            for journal in self.queue.journals.values():
                try:
                    await journal.close(self._is_saved)
                except VclustError as error:
                    if not journal.is_corrupt:
                        self._on_notice(f"{error} Its last results are missing.")
        if self.queue.tasks:
            self._publish()
        for path, count in Counter(task.log for task in unfinished).items():
            advice = f"In a new job, go on with: vclust task submit --resume --log {path}"
            if path == self.submissions.default_log:
                advice = f"`vclust task wait` keeps a job until they have. {advice}"
            self._on_notice(f"{count} of its tasks had not ended. {advice}")

    def _on_change(self, _: Task) -> None:
        if not self._are_counts_due:
            self._are_counts_due = True
            delay = max(0.1, self._next_counts - time.monotonic())
            asyncio.get_running_loop().call_later(delay, self._publish)

    def _publish(self) -> None:
        self._are_counts_due, self._next_counts = False, time.monotonic() + _COUNTS_SECONDS
        self._on_counts(dict(self.queue.counts))
