"""The queue's connections to node agents. A host that is cut off keeps its tasks."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from ..batch.control import divert
from ..jobs.record import Job
from ..jobs.routes import open_routes
from ..model.errors import VclustError
from ..model.task import Options
from ..system.debug_log import ignored
from ..system.line_link import LineLink
from ..system.sockets import Message
from .task import Task, outputs_of

_RETRY_SECONDS = 1
_MAX_KNOWN_OPTIONS = 256


class Observer(Protocol):
    def on_presence(self, ranks: Sequence[int]) -> None:
        """Their host has become reachable, or ceased to be."""

    def on_report(self, task: Task, report: Message | None) -> None:
        """With None, the order to start it never arrived."""


async def reach(job: Job, ranks: Sequence[int], **purpose: object) -> dict[int, int]:
    """A descriptor for each host that answers, by the first of its ranks."""
    with ignored(VclustError, OSError, RuntimeError):  # the last, if no thread can start
        routes = await asyncio.to_thread(open_routes, job, ranks)
        return {
            here[0]: divert(connection, **purpose).detach()
            for here, connection in routes
            if not isinstance(connection, str)
        }
    return {}


class Host:
    def __init__(self, job: Job, ranks: Sequence[int], observer: Observer) -> None:
        self._job = job
        self.ranks = ranks
        self._observer = observer
        self._link: LineLink | None = None
        self.is_reachable = False
        self._runs: dict[int, Task] = {}  # by a number that is new with each attempt
        self._numbers = itertools.count(1)
        self._heard: list[int] = []  # the node agent keeps a report until it learns of that
        self._known: dict[int, Options] = {}  # those that it has been sent, by identity

    async def keep_link(self, fd: int | None) -> None:
        for epoch in itertools.count(1):
            if fd is not None:
                self._link = LineLink(fd, self._on_message)
                try:
                    await self._link.closed.wait()
                finally:
                    self._link.close()
                self.is_reachable = False
                self._observer.on_presence(self.ranks)
            await asyncio.sleep(_RETRY_SECONDS)
            fd = (await reach(self._job, self.ranks, to="tasks", epoch=epoch)).get(self.ranks[0])

    def start(self, task: Task, may_have_outputs: bool) -> None:
        run, key = next(self._numbers), id(task.options)
        self._runs[run] = task
        order: Message = {
            "start": run,
            "id": task.id,
            "words": task.words,
            "shares": task.shares,
            "attempt": task.attempts,
            "outputs": outputs_of(task.log),
            "is_again": may_have_outputs or task.attempts > 1,
            "key": key,
            "heard": self._heard,
        }
        if key not in self._known:
            if len(self._known) == _MAX_KNOWN_OPTIONS:
                self._known.clear()
                order["forget"] = True
            self._known[key], order["options"] = task.options, task.options.to_json()
        self._heard = []
        self._send(order)

    def stop(self, is_meant: Callable[[Task], bool]) -> None:
        if runs := [run for run, task in self._runs.items() if is_meant(task)]:
            self._send({"stop": runs})

    def _send(self, order: Message) -> None:
        if self._link and self.is_reachable:
            self._link.send(order)

    def _on_message(self, message: Message) -> None:
        if "running" not in message:
            self._take(message)
            return
        for report in message["ended"]:
            self._take(report)
        for run in self._runs.keys() - message["running"]:
            self._observer.on_report(self._runs.pop(run), None)
        self._known.clear()
        self.is_reachable = True
        self.stop(lambda task: task.is_cancelled)
        self._observer.on_presence(self.ranks)

    def _take(self, report: Message) -> None:
        self._heard.append(report["run"])
        if task := self._runs.pop(report["run"], None):
            self._observer.on_report(task, report)
