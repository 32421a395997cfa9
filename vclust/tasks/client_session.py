"""One client of the queue. It asks one thing at a time, and learns only what is durable.

A request is answered by any number of `news`, and then by `done` or `error`.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..model.errors import UsageError, VclustError
from ..model.task import Choice
from ..system.debug_log import ignored
from ..system.line_link import LineLink
from ..system.sockets import Message
from .queue import Queue
from .submission import Intake
from .task import Task, choose, tally

PULSE_SECONDS = 5  # the longest silence during a request
_PROGRESS_SECONDS = 0.2
_BATCH = 500


class Caller:
    def __init__(self, fd: int, queue: Queue, intake: Intake) -> None:
        self._queue = queue
        self._intake = intake
        self._requests: asyncio.Queue[Message] = asyncio.Queue()
        self._watched: set[int] = set()
        self._due: list[Task] = []
        self._is_due = asyncio.Event()
        self.link = LineLink(fd, self._on_message)

    async def serve(self) -> None:
        answering = asyncio.create_task(self._answer_all())
        try:
            await self.link.closed.wait()
        finally:
            answering.cancel()
            self.link.close()

    def _on_message(self, message: Message) -> None:
        if "more" not in message:
            self._requests.put_nowait(message)
            return
        self._watched.update(message["more"])
        self._look_at(message["more"])

    def _look_at(self, ids: Iterable[int]) -> None:
        for task in filter(None, map(self._queue.tasks.get, ids)):
            self._on_watched(task)

    async def _answer_all(self) -> None:
        while request := await self._requests.get():
            pulse = asyncio.create_task(self._pulse())
            try:
                self.link.send({"done": await getattr(self, f"_do_{request.pop('do')}")(**request)})
            except VclustError as error:
                self.link.send({"error": str(error), "is_usage": isinstance(error, UsageError)})
            except Exception as error:
                self.link.send({"error": f"internal error: {error!r}"})
            finally:
                pulse.cancel()

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            self.link.send({})

    async def _do_submit(self, **request: Any) -> object:
        # Shielded, since what is in the log must be queued even if the client has left.
        return await asyncio.shield(self._intake.submit(request))

    async def _do_retry(self, choice: list[Any]) -> object:
        return await asyncio.shield(self._intake.retry(self._choose(choice)))

    async def _do_cancel(self, choice: list[Any]) -> object:
        tasks = [task for task in self._choose(choice) if not task.has_ended]
        self._queue.cancel(tasks)
        await self._sync()
        return [task.id for task in tasks]

    async def _do_limit(self, is_changed: bool, limit: int | None) -> object:
        scheduler = self._queue.scheduler
        if is_changed:
            scheduler.limit = limit
            self._queue.dispatch()
        return {"limit": scheduler.limit, "slots": scheduler.slot_count}

    async def _do_list(self, choice: list[Any]) -> None:
        await self._tell(self._choose(choice))

    async def _do_wait(self, choice: list[Any], states: list[str], seconds: float | None) -> object:
        """Until none is in those states. With no choice, later submissions count too."""
        queue, changed, is_over = self._queue, asyncio.Event(), asyncio.Event()
        is_all = Choice(*choice)[:2] == (None, None)
        ids = set() if is_all else {task.id for task in self._choose(choice)}
        left = {it for it in ids if queue.tasks[it].state in states}

        def look(task: Task | None = None) -> None:
            if task and task.id in ids:
                (left.add if task.state in states else left.discard)(task.id)
            is_busy = any(map(queue.counts.get, states)) if is_all else left
            (is_over.clear if is_busy else is_over.set)()
            changed.set()

        def counts() -> dict[str, int]:
            return dict(queue.counts) if is_all else tally(queue.tasks[it] for it in ids)

        look()
        with self._listening(look), suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    changed.clear()
                    has_ended, answer = is_over.is_set(), counts()
                    if await self._sync() and has_ended:
                        return answer
                    news = {"counts": answer, "fault": queue.fault, "limit": queue.scheduler.limit}
                    self.link.send({"news": news})
                    await (asyncio.sleep(1) if has_ended else _at_most(_PROGRESS_SECONDS, is_over))
                    await _at_most(0 if is_over.is_set() else PULSE_SECONDS, changed)
        has_ended, answer = is_over.is_set(), counts()  # the time may have run out on the log
        return answer if await self._sync() and has_ended else answer | {"is_late": True}

    async def _do_watch(self) -> None:
        """It never ends. Each task that a `more` message names is described once it has ended."""
        with self._listening(self._on_watched):
            self._look_at(list(self._watched))  # they may have been named before this began
            while await self._is_due.wait():
                self._is_due.clear()
                due, self._due = self._due, []
                descriptions = [task.describe() for task in due if task.has_ended]
                self._watched.update(task.id for task in due if not task.has_ended)  # retried
                while not await self._sync():
                    await asyncio.sleep(1)
                self.link.send({"news": descriptions})
                await self.link.drain()

    def _on_watched(self, task: Task) -> None:
        if task.id in self._watched and task.has_ended:
            self._watched.remove(task.id)
            self._due.append(task)
            self._is_due.set()

    def _choose(self, choice: Iterable[Any]) -> list[Task]:
        return choose(self._queue.tasks, Choice(*choice))

    async def _tell(self, tasks: list[Task]) -> None:
        for first in range(0, len(tasks), _BATCH):
            descriptions = [task.describe() for task in tasks[first : first + _BATCH]]
            await self._sync()
            self.link.send({"news": descriptions})
            await self.link.drain()
            await asyncio.sleep(0)

    async def _sync(self) -> bool:
        """With a full disk, users must still be able to look and to cancel."""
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


async def _at_most(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
