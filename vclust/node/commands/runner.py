"""Runs the tasks that the queue sends to this host, also while the queue cannot be reached."""

import os
from collections.abc import Mapping
from functools import partial

from ...model.task import Options
from ...system.line_link import LineLink
from ...system.sockets import Message
from ..rank import Node, Rank
from .attempt import Attempt


class Runner:
    def __init__(self, node: Node, ranks: Mapping[int, Rank]) -> None:
        self._node = node
        self._ranks = ranks
        self._link: LineLink | None = None
        self._epoch = -1
        self._options: dict[int, Options] = {}
        self._running: dict[int, Attempt] = {}
        self._ended: dict[int, Message] = {}  # until the queue has heard of them

    def connect(self, fd: int, epoch: int) -> None:
        """What the queue does not find in the greeting, it runs elsewhere. So the old link ends."""
        if epoch <= self._epoch:
            os.close(fd)
            return
        if self._link:
            self._link.close()
        self._epoch, self._link = epoch, LineLink(fd, self._on_order)
        self._options.clear()
        self._link.send({"running": list(self._running), "ended": list(self._ended.values())})

    def _on_order(self, order: Message) -> None:
        if "stop" in order:
            for attempt in list(filter(None, map(self._running.get, order["stop"]))):
                attempt.cancel()
            return
        for run in order["heard"]:
            self._ended.pop(run, None)
        if "forget" in order:
            self._options.clear()
        if "options" in order:
            self._options[order["key"]] = Options.from_json(order["options"])
        options, run, kind = self._options[order["key"]], order["start"], Attempt
        if options.mpirun:
            from .mpi import MpiAttempt

            kind = MpiAttempt
        rank, on_end = self._ranks[order["shares"][0][0]], partial(self._report, run)
        self._running[run] = kind(self._node, rank, order, options, on_end)
        self._running[run].begin()

    def _report(self, run: int, report: Message) -> None:
        del self._running[run]
        self._ended[run] = report
        report["run"] = run
        if self._link:
            self._link.send(report)
