"""Takes one allocation from its start to its release."""

import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..batch.manager import Allocation
from ..jobs.record import Job
from ..jobs.record_files import RECORD
from ..model import lifecycle
from ..model.definition import vm_name
from ..model.errors import VclustError, describe
from ..model.lifecycle import Ending, Lifecycle
from ..model.report import Reporter
from ..model.states import State, VmState
from ..node.plan import Plan
from ..system import limits
from ..system.debug_log import ignored
from ..system.files import is_gone
from ..system.sockets import Message
from .control import ControlServer
from .drives import DriveWatch
from .host_commands import HostCommand, Work
from .leases import holding
from .nodes import Nodes, name_some

if TYPE_CHECKING:
    from ..tasks.server import Desk

_DIRECTORY_CHECK_SECONDS = 5


class Launcher:
    """Everything happens on the thread that calls `run`; other threads post to its queue."""

    def __init__(
        self,
        allocation: Allocation,
        plan: Plan,
        commands: Sequence[HostCommand],
        attached: bool,
        reporter: Reporter,
    ) -> None:
        self._allocation = allocation
        self._plan = plan
        self._commands = commands
        self._reporter = reporter
        self._life = Lifecycle(allocation.job.vm_count, len(commands))
        self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._work = Work(allocation, attached, self._on_exit, reporter)
        self._nodes: Nodes | None = None
        self._desk: Desk | None = None  # the task queue, from its first client on
        self._notices: list[str] = []
        slots = enumerate(allocation.placement.slots)
        self._drives = DriveWatch(r for r, it in slots if it.is_vm and plan.design(r, it).drives)
        self.drive_fault = ""  # why drives may lack data, once the job has ended
        self._control = ControlServer(
            allocation.listener, partial(self.on_end, lifecycle.cancelled())
        )
        self._life.pending = allocation.job.state is State.PENDING
        self._begun = self._last_news = 0.0  # until it has its resources
        self.job = allocation.job
        self.settled = threading.Event()  # ready, or ended

    def on_end(self, ending: Ending) -> None:
        """Safe in any thread."""
        self._queue.put(partial(self._life.end, ending))

    def on_notice(self, text: str) -> None:
        self._queue.put(partial(self._notice, text))

    def on_signal(self, number: int) -> None:
        """For the job's commands."""
        self._queue.put(partial(self._work.send_signal, number))

    def on_turn(self, waiting: bool) -> None:
        self._queue.put(partial(self._take_turn, waiting))

    def run(self) -> Job:
        self._log(f"starting {self.job.definition}")
        with ExitStack() as held:
            held.callback(self.settled.set)
            held.callback(self._release)
            held.callback(self._control.close)
            try:
                self._allocation.begin(self)
                self._handle_events(until=lambda: bool(self._begun))
                if not self._life.ending:
                    claim = holding(self._plan, self.job.cluster, self._allocation.directory.path)
                    self._plan = held.enter_context(claim)
                    self._last_news = time.monotonic()
                    self._nodes = Nodes(self._allocation, self._plan, self._post_node_event)
                    held.callback(self._nodes.stop)
                    held.callback(self._conclude)
                    held.callback(self._await_drives)
                    held.callback(self._close_desk)
                    held.callback(self._work.stop, self._plan.grace)
                    self._handle_events(until=lambda: False)
            except (VclustError, OSError) as error:
                self._life.end(lifecycle.failed(describe(error)))
            except Exception as error:  # whatever went wrong, the cluster is released
                self._life.end(lifecycle.failed(f"its launcher failed: {error!r}"))
            self._reporter.progress(None if self._commands else "releasing the cluster")
        return self.job

    def _handle_events(self, until: Callable[[], bool]) -> None:
        while not self._life.ending and not until():
            self._handle_next_events()
            self._publish()

    def _handle_next_events(self) -> None:
        left = min((deadline for deadline, _ in self._deadlines()), default=inf) - time.monotonic()
        with suppress(queue.Empty):
            self._queue.get(timeout=min(max(left, 0), _DIRECTORY_CHECK_SECONDS))()
        self._drain()
        for path in (self._allocation.cluster_dir, self._allocation.directory.path / RECORD):
            if is_gone(path):  # nobody could reach the job, or end it
                self._life.end(lifecycle.failed(f"{path} was removed."))
        for deadline, ending in self._deadlines():
            if deadline <= time.monotonic():
                self._life.end(ending)

    def _deadlines(self) -> list[tuple[float, Ending]]:
        if not self._begun:
            return []
        deadlines = [(self._begun + (self._allocation.time_limit or inf), lifecycle.timed_out())]
        if self._nodes and not self._life.ready:
            seconds = 2 * self._plan.boot_timeout + 30  # a snapshot's build, then a VM's boot
            hosts = name_some(self._nodes.silent)
            silent = lifecycle.failed(f"the node agent on {hosts} said nothing for {seconds:g} s.")
            deadlines.append((self._last_news + seconds, silent))
        return deadlines

    def _drain(self) -> None:
        while not self._queue.empty():
            self._queue.get()()

    def _take_turn(self, waiting: bool) -> None:
        self._life.pending = waiting
        self._show_progress("waiting for cores" * waiting)
        if not waiting:
            self._begun = self._last_news = time.monotonic()

    def _on_exit(self, status: int) -> None:
        self._queue.put(partial(self._life.command_ended, status))

    def _post_node_event(self, event: Message) -> None:
        self._drives.hear(event)
        if event["event"] != "writing":
            self._queue.put(partial(self._on_node_event, event))

    def _on_node_event(self, event: Message) -> None:
        self._last_news = time.monotonic()
        if self._life.ending:
            return
        if event["event"] == "vm":
            self._on_vm_change(event["rank"], VmState(event["state"]), event["reason"])
        elif event["event"] == "crash":
            self._tell_of_stall(event["rank"], event["text"])
        elif event["event"] == "caller":
            self._desk = self._desk or self._open_desk()
            self._desk.on_caller(event["rank"], event["ticket"])
        elif event["event"] == "progress":
            self._show_progress(event["text"])
        elif event["event"] == "notice":
            self._notice(event["text"])
        elif event["event"] == "signal":
            self._work.send_signal(event["number"])
        elif event["event"] == "timeout":
            self._life.end(lifecycle.timed_out())
        elif event["event"] == "checkpointed":
            self._life.end(lifecycle.checkpointed())
        elif event["event"] == "gone":
            self._life.end(lifecycle.failed(event["text"]))

    def _on_vm_change(self, rank: int, state: VmState, reason: str) -> None:
        if reason and self.job.job_dir:
            reason = f"on {self._allocation.placement.host(rank)} {reason}"
        self._life.vm_changed(rank, state, reason)
        if self._desk and not self._life.ending:
            self._desk.on_vm_change(rank, state)
        if state is VmState.FAILED and not self._life.ending:
            self._notice(f"{vm_name(rank)} {reason}")
        elif state.is_stalled:
            self._tell_of_stall(rank, reason)
        elif reason and state is not VmState.FAILED:
            self._log(f"{vm_name(rank)} {reason}")
        if not self._life.ready:
            self._show_progress()

    def _tell_of_stall(self, rank: int, text: str) -> None:
        """Its first line is for the user, and any oops for the log."""
        summary, _, oops = text.partition("\n")
        self._notice(f"{vm_name(rank)} {summary}")
        if oops:
            self._log(f"{vm_name(rank)}'s last words:\n{oops.rstrip()}")

    def _await_drives(self) -> None:
        def on_wait() -> None:
            self._reporter.progress("shutting down the VMs that have drives")
            self._allocation.directory.note_shutdown()

        if self._nodes and self._life.ready and self._drives.is_needed:
            self._nodes.stop_ranks()
            self.drive_fault = self._drives.wait(2 * self._plan.grace, on_wait)

    def _open_desk(self) -> "Desk":
        from ..tasks.server import Desk, Owner

        owner = Owner(
            on_counts=lambda counts: self._queue.put(partial(self._count_tasks, counts)),
            on_notice=self.on_notice,
            on_failure=lambda reason: self.on_end(lifecycle.failed(reason)),
        )
        placement = self._allocation.placement
        slots = [self._plan.cpus(rank, slot) for rank, slot in enumerate(placement.slots)]
        desk = Desk(self.job, placement, slots, self._allocation.directory, owner)
        for rank, state in self._life.unusual.items():
            desk.on_vm_change(rank, state)
        return desk

    def _close_desk(self) -> None:
        if self._desk:
            self._desk.close()

    def _count_tasks(self, counts: Mapping[str, int]) -> None:
        self.job = replace(self.job, tasks=counts)
        if not self._life.ending:
            self._update()

    def _update(self) -> None:
        try:
            self._allocation.update(self.job)
        except VclustError as error:
            self._notice(str(error))

    def _publish(self) -> None:
        life, before = self._life, self.job
        starting = life.state is State.RUNNING and not before.started_at
        vm_states = {str(rank): state for rank, state in life.unusual.items()}
        started_at = time.time() if starting else before.started_at
        self.job = replace(before, state=life.state, vm_states=vm_states, started_at=started_at)
        if self.job != before:
            self._update()
        if starting:
            self._log("ready")
            self._reporter.progress(None)
            self._control.tell("ready")
            for command in self._commands:
                self._work.start(command)
            self.settled.set()

    def _result(self) -> Job:
        self._drain()
        state, status, reason = self._life.result()
        job = replace(self.job, state=state, exit_status=status, reason=limits.named(reason))
        job = replace(job, ended_at=time.time())
        with ignored(VclustError):  # nothing may keep the job from its release
            job = self._allocation.revise(job)
        is_done = job.state is State.COMPLETED and self._life.ending != lifecycle.checkpointed()
        if is_done and self._desk and self._desk.unfinished:
            job = replace(job.as_failed("it ended before its tasks had"), exit_status=1)
        if self.drive_fault:
            reason = "; ".join(filter(None, (job.reason.rstrip("."), self.drive_fault)))
            job = replace(job.as_failed(reason), exit_status=job.exit_status or VclustError.status)
        return job

    def _conclude(self) -> None:
        with ignored(VclustError):
            self._allocation.conclude(self._result())

    def _release(self) -> None:
        job = self.job = self._result()
        self._log(
            f"{job.state}, with status {job.exit_status}" + f": {job.reason}" * bool(job.reason)
        )
        try:
            self._allocation.release(self.job)
        except (VclustError, OSError) as error:
            self._reporter.notice(describe(error))
        self._reporter.progress(None)

    def _show_progress(self, text: str = "") -> None:
        text = text or f"starting: {self._life.booted_count} of {self.job.vm_count} ready"
        self._reporter.progress(text)
        self._control.tell("progress", text)

    def _notice(self, text: str) -> None:
        if text in self._notices and not self._life.ready:  # each host may have the same to say
            return
        if self.job.job_dir and not self._life.ready:
            self._notices.append(text)
            self._allocation.directory.write_notices(self._notices)
        self._log(text)
        self._reporter.notice(text)
        self._control.tell("notice", text)

    def _log(self, text: str) -> None:
        with (
            ignored(OSError),
            self._allocation.directory.events.open("a", errors="replace") as log,
        ):
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
