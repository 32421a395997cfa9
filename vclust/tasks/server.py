"""The queue as its launcher sees it: a thread with a loop of its own."""

import asyncio
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple

from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model.errors import VclustError
from ..model.placement import Placement
from ..model.states import VmState
from ..system.resources import allow_many_files
from .client_session import Caller
from .hosts import reach
from .queue import Queue
from .shelf import default_log
from .submission import Intake
from .task import Task

_COUNTS_SECONDS = 5  # between two writes to etcd
_CLOSE_SECONDS = 30
_AT_ONCE = 8  # clients that are being called back
_OWN, _A_TUNNEL = 64, 6  # descriptors


class Owner(NamedTuple):
    """These are called on the queue's thread."""

    on_counts: Callable[[Mapping[str, int]], None]
    on_notice: Callable[[str], None]
    on_failure: Callable[[str], None]


class Desk:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        slots: Sequence[int],
        directory: JobDirectory,
        owner: Owner,
    ) -> None:
        self._job = job
        self._directory = directory
        self._owner = owner
        self._queue = Queue(job, placement, slots)
        self._intake = Intake(self._queue, job, placement, directory, owner.on_notice)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: self._fail(context))
        self._closing = asyncio.Event()
        self._work: set[asyncio.Task[None]] = set()
        self._limit = allow_many_files()  # the job's commands have started, with their own limit
        each = _A_TUNNEL if job.job_dir else 1
        self._room = max((self._limit - _OWN) // each - len(placement.hosts) - _AT_ONCE, 4)
        self._calling = asyncio.Semaphore(_AT_ONCE)
        self.unfinished = 0  # once it is closed: the tasks that the job's end has cut short
        self._next_counts = 0.0
        self._are_counts_due = False
        self._queue.listeners.add(self._on_change)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def on_caller(self, rank: int, ticket: int) -> None:
        """A client is waiting at the node agent of that rank."""
        self._loop.call_soon_threadsafe(lambda: self._start(self._call_back(rank, ticket)))

    def on_vm_change(self, rank: int, state: VmState) -> None:
        self._loop.call_soon_threadsafe(self._queue.on_vm_change, rank, state)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        self._start(self._link_hosts())
        await self._closing.wait()
        async with self._intake.turn:
            unfinished = self._queue.close()
            self.unfinished = len(unfinished)
            for work in self._work:
                work.cancel()
            for journal in self._queue.journals.values():
                try:
                    await journal.close()
                except VclustError as error:
                    if not journal.is_corrupt:
                        self._owner.on_notice(f"{error} Its last results are missing.")
            self._owner.on_counts(dict(self._queue.counts))
            self._mention(unfinished)
            for work in asyncio.all_tasks() - {asyncio.current_task()}:
                work.cancel()

    async def _link_hosts(self) -> None:
        hosts = self._queue.hosts
        fds = await reach(self._job, [host.ranks[0] for host in hosts], to="tasks", epoch=0)
        for host in hosts:
            self._start(host.keep_link(fds.get(host.ranks[0])))

    async def _call_back(self, rank: int, ticket: int) -> None:
        self._room -= 1
        refusal = f"the job's queue has as many clients as {self._limit} open files allow"
        busy = f"{refusal} (ulimit -n). Try again when others have left." if self._room < 0 else ""
        try:
            async with self._calling:
                fds = await reach(self._job, [rank], to="caller", ticket=ticket, busy=busy)
            for fd in fds.values():
                await Caller(fd, self._queue, self._intake).serve()
        finally:
            self._room += 1

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._work.add(task := self._loop.create_task(work))
        task.add_done_callback(self._work.discard)

    def _on_change(self, _: Task) -> None:
        if not self._are_counts_due:
            self._are_counts_due = True
            self._loop.call_later(max(0.1, self._next_counts - time.monotonic()), self._publish)

    def _publish(self) -> None:
        self._are_counts_due, self._next_counts = False, time.monotonic() + _COUNTS_SECONDS
        self._owner.on_counts(dict(self._queue.counts))

    def _mention(self, unfinished: list[Task]) -> None:
        for path, count in Counter(task.log for task in unfinished).items():
            advice = " `vclust task wait` keeps a job until they have." * (
                path == default_log(self._directory)
            )
            self._owner.on_notice(
                f"{count} of its tasks had not ended.{advice} In a new job, go on with: "
                f"vclust task submit --resume --log {path}"
            )

    def _fail(self, context: dict[str, Any]) -> None:
        """A bug here would leave tasks waiting for ever, so it ends the job."""
        error = context.get("exception")
        if error and not isinstance(error, VclustError):  # that was for a client that has left
            self._owner.on_failure(f"its task queue failed: {error!r}")
