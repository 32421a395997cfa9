"""A launcher's cluster: what is known of it, and the operations on all of it."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..batch.allocation import Allocation
from ..checkpoints.work import BatchWork
from ..model import lifecycle
from ..model.errors import Cause, Unreachable, VclustError
from ..model.hosts.placement import Placement
from ..model.lifecycle import Ending, Lifecycle
from ..model.states import State
from ..node.plan import Plan
from ..protocol import events
from ..protocol.calls import News
from ..protocol.envelope import Notice, Working
from ..protocol.vm_calls import Reported
from ..system.loop import within
from .agents import Agents
from .checkpoints.resumption import Resumption
from .checkpoints.saving import Saving
from .faults.network import NetFaults
from .host_commands import HostCommands
from .job_log import JobLog
from .links import Links
from .vm_states import VmStates

if TYPE_CHECKING:
    from ..tasks.server import TaskServer
    from .stack import Conductor

_PUBLISHING_SECONDS = 30


class Cluster:
    """The state that a launcher's parts share, on its loop.

    Only `job`, `post` and the `on_` methods are for other threads.
    """

    def __init__(
        self,
        allocation: Allocation,
        plan: Plan,
        batch: BatchWork,
        log: JobLog,
        commands: HostCommands,
        command_count: int,
    ) -> None:
        self.allocation = allocation
        self.job = allocation.job
        self.plan = plan
        self.log = log
        self._commands = commands
        self.loop = asyncio.new_event_loop()
        self.changed, self.ready = asyncio.Event(), asyncio.Event()
        self._unpublished: list[asyncio.Event] = []  # each is set by the next publication
        stack = plan.request.stack
        has_last_word = bool(stack and stack.exit_code_from)  # that service counts as a command
        self.life = Lifecycle(self.job.vm_count, command_count + has_last_word)
        self.life.pending = self.job.state is State.PENDING
        self.conductor: Conductor | None = None
        if stack:
            from . import stack as conducting

            is_work = not command_count and bool(has_last_word or batch.token)
            facts = self.life, log, allocation.directory, is_work
            self.conductor = conducting.Conductor(stack, *facts)
        self.agents: Agents | None = None
        self.tasks: TaskServer | None = None  # from its first client on
        self.task_counts: Mapping[str, int] = {}
        self.start = Resumption(allocation, log, plan, batch)
        self.saving = Saving(self)
        self.net = NetFaults(self)
        self.vm_states = VmStates(allocation, self.life, log)

    def post(self, function: Callable[..., None], *arguments: object) -> None:
        """Call the function on the loop, and then publish what it has changed."""
        self.loop.call_soon_threadsafe(function, *arguments)
        self.loop.call_soon_threadsafe(self.changed.set)

    def on_end(self, ending: Ending) -> None:
        self.post(self.saving.hear, ending)
        self.post(self.life.end, ending)

    def on_notice(self, text: str) -> None:
        self.post(self.log.notice, text)

    # Operations, for clients or for the launcher itself.

    @property
    def links(self) -> Links:
        """The way to the ranks of a running cluster."""
        if not self.agents or not self.life.ready:
            raise Unreachable(f"job {self.job.label} is not running.", cause=Cause.JOB_ENDING)
        return self.agents.links

    @property
    def placement(self) -> Placement:
        return self.allocation.placement

    async def record(self, text: str) -> None:
        """Add a line to the job's events, and return once it is in their file."""
        self.log.record(text)
        await asyncio.to_thread(self.log.write)

    async def follow_start(self, follower: Callable[[News], None]) -> None:
        self.log.follow(follower)
        try:
            await self.ready.wait()
        finally:
            self.log.followers.discard(follower)

    def end_as_saved(self, ending: Ending) -> None:
        self.life.end(ending)  # before its commands can fail
        self._commands.dismiss()
        self.changed.set()

    async def show_changes(self, reports: Sequence[Reported]) -> None:
        """Return once the job's record and its events have those changes of its VMs."""
        await self.vm_states.catch_up(reports)
        if not self.life.ending:
            self._unpublished.append(published := asyncio.Event())
            self.changed.set()
            await within(_PUBLISHING_SECONDS, published)

    def note_snapshots(self, count: int) -> None:
        self.life.note_snapshots(count)
        self.changed.set()

    def task_server(self) -> "TaskServer":
        if not self.tasks:
            from ..tasks.server import TaskServer

            links, placement = self.links, self.placement
            slots = [self.plan.cpus(rank, slot) for rank, slot in enumerate(placement.slots)]
            facts = self.job, placement, slots, self.start.default_task_log, self.start.note_log
            self.tasks = TaskServer(*facts, self._count_tasks, self.on_notice)
            for rank, state in self.life.unusual.items():
                self.tasks.queue.on_vm_change(rank, state)
            links.carry_tasks(dict(zip(placement.hosts, self.tasks.queue.hosts, strict=True)))
        return self.tasks

    # What changes its state, and how that becomes known.

    def hear(self, event: events.Event) -> None:
        """Take in an event from a node agent."""
        if isinstance(event, events.Failed):
            self.saving.host_lost.set()
        if self.life.ending:
            return
        self.changed.set()
        match event:
            case events.VmChanged(rank, state):
                self.vm_states.hear(event)
                if self.tasks and not self.life.ending:
                    self.tasks.queue.on_vm_change(rank, state)
                self.show_progress()
            case events.ServiceChanged() if self.conductor and self.agents:
                self.agents.release_services(self.conductor.hear(event))
                self.show_progress()
            case events.VmCrashed():
                self.vm_states.hear_crash(event)
            case Working(text):
                self.log.progress(text)
            case Notice(text):
                self.log.notice(text)
            case events.Vanished(rank, path):
                self.log.vanished(rank, path)
            case events.Signalled(number=number):
                self._commands.send_signal(number)
            case events.TimeIsUp():
                self.life.end(lifecycle.TIMED_OUT)
            case events.Failed(reason, cause):
                self.on_end(lifecycle.failed(reason, cause))  # after any cause that has been posted

    def show_progress(self) -> None:
        """Say what the job's start is waiting for."""
        if not self.life.ready:
            self.log.progress(f"starting: {self.life.booted_count} of {self.job.vm_count} ready")
        elif self.conductor and self.life.awaits_services:
            self.log.progress(self.conductor.progress)

    async def publish(self) -> bool:
        """Write the job's record and its log. Return whether it has just become ready."""
        life, before = self.life, self.job
        is_starting = life.state is State.RUNNING and not before.started_at
        if is_starting:
            self.log.record("ready")
            self.log.is_starting = False
        self.job = replace(
            before,
            state=life.state,
            vm_states={str(rank): state for rank, state in life.unusual.items()},
            started_at=time.time() if is_starting else before.started_at,
            tasks=self.task_counts,
        )
        awaited, self._unpublished = self._unpublished, []
        await asyncio.to_thread(self._write, self.job != before)
        for published in awaited:
            published.set()
        return is_starting

    def _write(self, is_changed: bool) -> None:
        self.log.write()
        try:
            if is_changed:
                self.allocation.update(self.job)
        except VclustError as error:
            self.on_notice(str(error))

    def _count_tasks(self, counts: Mapping[str, int]) -> None:
        self.task_counts = counts
        self.changed.set()
