"""The life of a job's tasks, from acceptance to their results."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..checkpoints.work import KeptAttempt
from ..guest.command import CANCELLED, NOT_STARTED, Result
from ..model.definition import vm_name
from ..model.hosts.placement import Placement
from ..model.states import VmState
from ..model.tasks.ids import Choice
from ..model.tasks.task import Options, TaskState
from ..node.messages import TaskEnded
from . import log
from .hosts import Host
from .journal import Journal
from .scheduler import Scheduler, Shape
from .task import Task, choose, state_after

# A task that kills its VM must not take all the others with it.
MAX_LOSSES = 3
_CANCELLED = Result(CANCELLED, 143, "was cancelled before it started")


def shape_of(options: Options) -> Shape:
    cores, is_spread = options.command.cores, bool(options.mpirun)
    return Shape(cores, options.ranks, is_spread, options.at_once, options.array)


class Queue:
    """A job's tasks. Each change goes to a log; call `sync` before telling anyone of it."""

    def __init__(self, placement: Placement, slots: Sequence[int]) -> None:
        self._slots = slots
        self._rebooting: set[int] = set()
        self.is_closed = self._has_lost_ranks = False
        self.scheduler = Scheduler(slots)
        self.hosts = [Host(placement.ranks_on(host), self) for host in placement.hosts]
        self._host_of = {rank: host for host in self.hosts for rank in host.ranks}
        self.tasks: dict[int, Task] = {}
        self.counts: Counter[str] = Counter(dict.fromkeys(TaskState, 0))
        self.journals: dict[str, Journal] = {}
        self.fault = ""  # why results cannot be recorded, so that no task starts
        self.is_held = False  # no task starts, as the cluster is being saved
        self.listeners: set[Callable[[Task], None]] = set()  # of each change of state

    def take(self, task: Task) -> None:
        """Add a task, in the place of any ended one with its id."""
        if earlier := self.tasks.get(task.id):
            self.counts[earlier.state] -= 1
        self.tasks[task.id] = task
        self._settle(task, None)

    def take_up(self, task: Task, kept: KeptAttempt | None) -> None:
        """Add a task that was running at a checkpoint. If no VM has it, it waits again."""
        self.take(task)
        self.scheduler.occupy(task.id, shape_of(task.options), task.shares)
        if kept:
            self._host_of[task.shares[0][0]].take_up(task, kept)
        else:
            self.on_report(task, None)

    def chosen(self, choice: Choice) -> list[Task]:
        def between(first: int, last: int) -> Iterator[Task]:
            ids = range(first, last + 1) if last - first < len(self.tasks) else sorted(self.tasks)
            return (self.tasks[it] for it in ids if first <= it <= last and it in self.tasks)

        return list(choose(between, choice))

    def cancel(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.state is TaskState.PENDING:
                self._withdraw(task, _CANCELLED)
            elif task.state is TaskState.RUNNING:
                task.is_cancelled = True
        for host in self.hosts:
            host.stop_cancelled()
        self.dispatch()

    def abandon(self, journal: Journal) -> None:
        """Withdraw the pending tasks of a log in which nothing can be recorded any more."""
        for task in journal.tasks.values():
            if task.state is TaskState.PENDING:
                self._withdraw(task, Result(NOT_STARTED, 125, journal.fault.rstrip(".")))

    def renew(self, task: Task) -> None:
        before = task.state
        task.renew()
        self._settle(task, before)

    def dispatch(self) -> None:
        while not self._is_stopped and (found := self.scheduler.start_next()):
            task, now = self.tasks[found[0]], time.time()
            journal = self.journals[task.log]
            task.start(found[1], now)
            self._host_of[task.shares[0][0]].start(task, journal.had_outputs)
            journal.note(log.starting, task.id, task.shares, now)
            self._settle(task, TaskState.PENDING)

    @property
    def _is_stopped(self) -> bool:
        return bool(self.fault or self.is_closed or self.is_held)

    async def sync(self) -> None:
        for journal in list(self.journals.values()):
            await journal.sync()

    def retire(self) -> None:
        """Leave all tasks as they are, since a checkpoint has them."""
        self.is_closed = True

    def close(self) -> list[Task]:
        """End all unfinished tasks, and return them."""
        self.is_closed = True
        unfinished = [task for task in self.tasks.values() if not task.has_ended]
        for task in unfinished:
            before = task.state
            task.end(log.cut_short(task), None)  # the log's last line says as much
            self._settle(task, before)
        return unfinished

    def on_vm_change(self, rank: int, state: VmState) -> None:
        if state is VmState.BOOTING or state.is_on_purpose:  # its tasks wait for it
            self._rebooting.add(rank)
        else:
            self._rebooting.discard(rank)
            self._resize(rank, self._slots[rank] if state is VmState.RUNNING else 0)
        self.on_presence([rank])

    def on_presence(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            is_up = self._host_of[rank].is_reachable and rank not in self._rebooting
            self.scheduler.set_present(rank, is_up)
        self.dispatch()

    def on_report(self, task: Task, report: TaskEnded | None) -> None:
        """Learn how a task has ended. With None, the order to start it never arrived."""
        if self.is_closed:
            return
        self.scheduler.finish(task.id)
        if report is None:
            result, now, is_again = Result.lost("never reached its host"), time.time(), True
        else:
            result, now = report.result, report.ended_at
            task.started_at = report.started_at
            result, is_again = self._judge(task, result, report)
        is_again &= not self.journals[task.log].is_corrupt
        if is_again and not task.is_cancelled:
            self.journals[task.log].note(
                log.ending, "attempt", task.id, result, task.started_at, now
            )
            task.requeue()
            self._settle(task, TaskState.RUNNING)
        else:
            self._end(task, result._replace(outcome=CANCELLED) if is_again else result, now)
        self.dispatch()

    def _judge(self, task: Task, result: Result, report: TaskEnded) -> tuple[Result, bool]:
        """Return an attempt's result, and whether the task gets another attempt."""
        if not (loss := report.loss):
            if report.panicked_rank is not None:
                result = result._replace(reason=f"{vm_name(report.panicked_rank)} {result.reason}")
            has_failed = state_after(result) is TaskState.FAILED
            task.failures += has_failed
            return result, has_failed and task.failures <= task.options.retries
        task.losses += loss.has_begun
        if loss.is_out:
            self._resize(loss.rank, 0)
        shape = shape_of(task.options)
        is_again = task.losses <= MAX_LOSSES and self.scheduler.most(shape) >= shape.cores
        return result._replace(reason=f"{vm_name(loss.rank)} {result.reason}"), is_again

    def _resize(self, rank: int, slots: int) -> None:
        self._has_lost_ranks |= not slots
        result = Result(NOT_STARTED, 125, f"{vm_name(rank)} is gone, and it fits no other VM")
        for task_id in [] if self.is_closed else self.scheduler.resize(rank, slots):
            self._end(self.tasks[task_id], result, time.time())

    def _withdraw(self, task: Task, result: Result) -> None:
        self.scheduler.remove(task.id, task.options.priority, shape_of(task.options))
        self._end(task, result, time.time())

    def _end(self, task: Task, result: Result, at: float) -> None:
        before = task.state
        self.journals[task.log].note(log.ending, "result", task.id, result, task.started_at, at)
        task.end(result, at)
        self._settle(task, before)

    def _settle(self, task: Task, before: TaskState | None) -> None:
        if before:
            self.counts[before] -= 1
        self.counts[task.state] += 1
        if task.state is TaskState.PENDING:
            shape = shape_of(task.options)
            if self._has_lost_ranks and self.scheduler.most(shape) < shape.cores:
                self._end(task, Result(NOT_STARTED, 125, "fits no VM that is left"), time.time())
                return
            self.scheduler.add(task.id, task.options.priority, shape)
        for listener in self.listeners:
            listener(task)
