"""The queue's account of what runs on one host. A host that is cut off keeps its tasks."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..checkpoints.work import KeptAttempt
from ..model.tasks.task import Options
from ..node.messages import AdoptTasks, StartTask, StopTasks, TaskEnded, TaskInventory
from ..protocol.peer import Peer
from .task import Task, outputs_of

if TYPE_CHECKING:
    from .queue import Queue


_MAX_KNOWN_OPTIONS = 256


class Host:
    def __init__(self, ranks: Sequence[int], queue: "Queue") -> None:
        self.ranks = ranks
        self._queue = queue
        self._agent: Peer | None = None
        self.is_reachable = False
        self._runs: dict[int, Task] = {}
        self._numbers, self._epochs = itertools.count(1), itertools.count()
        self._heard: list[int] = []  # the node agent keeps a report until it learns of that
        self._known: dict[int, Options] = {}  # those that it has been sent, by identity
        self.untaken: list[tuple[Task, KeptAttempt]] = []  # restored, until it can be reached

    def adopt(self, agent: Peer) -> None:
        """Use this new connection. The host counts as reachable once its inventory has come."""
        self.lose(self._agent)
        self._agent = agent
        agent.note(AdoptTasks(next(self._epochs)))

    def lose(self, agent: Peer | None) -> None:
        if agent is self._agent and self.is_reachable:
            self.is_reachable = False
            self._queue.on_presence(self.ranks)

    def start(self, task: Task, may_have_outputs: bool, kept: KeptAttempt | None = None) -> None:
        run, key = next(self._numbers), id(task.options)
        is_known = key in self._known
        if forgets := not is_known and len(self._known) == _MAX_KNOWN_OPTIONS:
            self._known.clear()
        order = StartTask(
            run=run,
            id=task.id,
            words=task.words,
            shares=task.shares,
            attempt=task.attempts,
            outputs=outputs_of(task.log),
            is_again=may_have_outputs or task.attempts > 1,
            key=key,
            heard=self._heard,
            options=None if is_known else task.options,
            forgets_options=forgets,
            kept=kept,
            index=task.index,
        )
        self._runs[run], self._known[key], self._heard = task, task.options, []
        self._send(order)

    def take_up(self, task: Task, kept: KeptAttempt) -> None:
        if self.is_reachable:
            self.start(task, True, kept)
        else:
            self.untaken.append((task, kept))

    def stop_cancelled(self) -> None:
        if runs := [run for run, task in self._runs.items() if task.is_cancelled]:
            self._send(StopTasks(runs))

    def hear(self, note: TaskEnded | TaskInventory) -> None:
        if isinstance(note, TaskEnded):
            self._heard.append(note.run)
            if task := self._runs.pop(note.run, None):
                self._queue.on_report(task, note)
            return
        for report in note.ended:
            self.hear(report)
        for run in self._runs.keys() - note.running:
            self._queue.on_report(self._runs.pop(run), None)
        self._known.clear()
        self.is_reachable = True
        while self.untaken:
            self.take_up(*self.untaken.pop())
        self.stop_cancelled()
        self._queue.on_presence(self.ranks)

    def _send(self, order: StartTask | StopTasks) -> None:
        if self._agent and self.is_reachable:
            self._agent.note(order)
