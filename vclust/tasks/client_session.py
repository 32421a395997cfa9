"""Answers one client's calls about tasks. It learns only what the log has for good."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ..model.errors import VclustError
from ..protocol import task_calls as calls
from ..protocol.envelope import SIGN_OF_LIFE_SECONDS
from ..protocol.peer import SendUpdate
from ..system.debug_log import ignored
from ..system.loop import within
from .queue import Queue
from .submission import Submissions
from .task import Task, tally

_PROGRESS_SECONDS = 0.2
_RETRY_SECONDS = 1
_BATCH = 500


class ClientSession:
    def __init__(
        self, queue: Queue, submissions: Submissions, drain: Callable[[], Awaitable[None]]
    ) -> None:
        """`drain` waits until the client has taken what was sent."""
        self._queue = queue
        self._submissions = submissions
        self._drain = drain
        self._watched: set[int] = set()
        self._due: list[Task] = []
        self._is_due = asyncio.Event()

    async def answer(self, call: calls.TaskCalls, send: SendUpdate) -> object:
        queue = self._queue
        match call:
            # Shielded, since what is in the log must be queued even if the client has left.
            case calls.SubmitTasks():
                return await asyncio.shield(self._submissions.submit(call))
            case calls.RetryTasks(choice):
                return await asyncio.shield(self._submissions.retry(queue.chosen(choice)))
            case calls.CancelTasks(choice):
                tasks = [task for task in queue.chosen(choice) if not task.has_ended]
                queue.cancel(tasks)
                await self._sync()
                return [task.id for task in tasks]
            case calls.LimitTasks():
                if call.is_changed:
                    queue.scheduler.limit = call.limit
                    queue.dispatch()
                return calls.TaskLimit(queue.scheduler.limit, queue.scheduler.slot_count)
            case calls.ListTasks(choice):
                await self._list(queue.chosen(choice), send)
            case calls.AwaitTasks():
                return await self._wait(call, send)
            case calls.WatchTasks():
                await self._report_ends(send)
        return None

    def watch(self, ids: Iterable[int]) -> None:
        self._watched.update(ids)
        for task in filter(None, map(self._queue.tasks.get, ids)):
            self._on_watched(task)

    async def _list(self, tasks: list[Task], send: SendUpdate) -> None:
        for first in range(0, len(tasks), _BATCH):
            descriptions = [task.describe() for task in tasks[first : first + _BATCH]]
            await self._sync()
            send(descriptions)
            await self._drain()
            await asyncio.sleep(0)

    async def _wait(self, call: calls.AwaitTasks, send: SendUpdate) -> calls.Tally:
        queue, states, changed, is_over = self._queue, call.states, asyncio.Event(), asyncio.Event()
        is_all = call.choice.spans is None and call.choice.name is None
        ids = set() if is_all else {task.id for task in queue.chosen(call.choice)}
        left = {it for it in ids if queue.tasks[it].state in states}

        def look(task: Task | None = None) -> None:
            if task and task.id in ids:
                (left.add if task.state in states else left.discard)(task.id)
            is_busy = any(map(queue.counts.get, states)) if is_all else left
            (is_over.clear if is_busy else is_over.set)()
            changed.set()

        def count() -> dict[str, int]:
            return dict(queue.counts) if is_all else tally(queue.tasks[it] for it in ids)

        look()
        with self._listening(look), suppress(TimeoutError):
            async with asyncio.timeout(call.seconds):
                while True:
                    changed.clear()
                    has_ended, counts = is_over.is_set(), count()
                    if await self._sync() and has_ended:
                        return calls.Tally(counts)
                    send(calls.Tally(counts, False, queue.fault, queue.scheduler.limit == 0))
                    if has_ended:
                        await asyncio.sleep(_RETRY_SECONDS)
                    elif not await within(_PROGRESS_SECONDS, is_over):
                        await within(SIGN_OF_LIFE_SECONDS, changed)
        has_ended, counts = is_over.is_set(), count()  # the time may have run out on the log
        return calls.Tally(counts, is_late=not (await self._sync() and has_ended))

    async def _report_ends(self, send: SendUpdate) -> None:
        with self._listening(self._on_watched):
            self.watch(list(self._watched))  # they may have been named before this began
            while True:
                await self._is_due.wait()
                self._is_due.clear()
                due, self._due = self._due, []
                descriptions = [task.describe() for task in due if task.has_ended]
                self._watched.update(task.id for task in due if not task.has_ended)  # retried
                while not await self._sync():
                    await asyncio.sleep(_RETRY_SECONDS)
                send(descriptions)
                await self._drain()

    def _on_watched(self, task: Task) -> None:
        if task.id in self._watched and task.has_ended:
            self._watched.remove(task.id)
            self._due.append(task)
            self._is_due.set()

    async def _sync(self) -> bool:
        """Return whether the log is durable. On a full disk, users can still look and cancel."""
        with ignored(VclustError):
            await self._queue.sync()
            return True
        return False

    @contextmanager
    def _listening(self, listener: Callable[[Task], None]) -> Iterator[None]:
        self._queue.listeners.add(listener)
        try:
            yield
        finally:
            self._queue.listeners.discard(listener)
