"""Runs the tasks that the queue sends to this host, also while the queue cannot be reached."""

import asyncio
from collections.abc import Mapping

from ...model.tasks.task import Options
from ...protocol.peer import Peer
from ..messages import StartTask, TaskEnded, TaskInventory
from ..rank import Node, Rank
from .attempt import Attempt


class Runner:
    def __init__(self, node: Node, ranks: Mapping[int, Rank]) -> None:
        self._node = node
        self._ranks = ranks
        self._queue: Peer | None = None
        self._epoch = -1
        self._options: dict[int, Options] = {}
        self._running: dict[int, Attempt] = {}
        self._ended: dict[int, TaskEnded] = {}  # until the queue has heard of them

    def adopt(self, queue: Peer, epoch: int) -> None:
        """Report to the queue on a new connection. The old one ends, with any unread order."""
        if epoch <= self._epoch:
            queue.close()
            return
        if self._queue:
            self._queue.close()
        self._epoch, self._queue = epoch, queue
        self._options.clear()
        queue.note(TaskInventory(list(self._running), list(self._ended.values())))

    def start(self, order: StartTask) -> None:
        for run in order.heard:
            self._ended.pop(run, None)
        if order.forgets_options:
            self._options.clear()
        if order.options:
            self._options[order.key] = order.options
        options, kind = self._options[order.key], Attempt
        if options.mpirun:
            from .mpi import MpiAttempt

            kind = MpiAttempt
        attempt = kind(self._node, self._ranks[order.shares[0][0]], order, options, self._report)
        self._running[order.run] = attempt
        attempt.begin()

    def stop(self, runs: list[int]) -> None:
        for attempt in list(filter(None, map(self._running.get, runs))):
            attempt.cancel()

    async def settle(self) -> None:
        """Wait until each task that has ended is reported, so that all others run."""
        while closing := [it.closing for it in self._running.values() if it.closing]:
            await asyncio.wait(closing)

    def attempts_on(self, rank: int) -> list[Attempt]:
        return [it for it in self._running.values() if it.rank_number == rank and not it.closing]

    def _report(self, report: TaskEnded) -> None:
        del self._running[report.run]
        self._ended[report.run] = report
        if self._queue:
            self._queue.note(report)
