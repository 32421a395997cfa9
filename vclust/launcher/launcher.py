"""The owner of one cluster, from its allocation to its release."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..batch.allocation import Allocation
from ..checkpoints.work import BatchWork
from ..jobs.directory import RECORD
from ..jobs.record import Job
from ..model import lifecycle
from ..model.errors import Cause, Unreachable, VclustError, cause_of
from ..model.lifecycle import Ending, Lifecycle
from ..model.placement import Placement
from ..model.report import Reporter, describe
from ..model.states import State
from ..node.plan import Plan
from ..protocol import events
from ..protocol.calls import News
from ..protocol.envelope import Notice, Working
from ..protocol.vm_calls import Reported
from ..system import signals
from ..system.debug_files import DebugFile
from ..system.debug_log import debug, ignored
from ..system.files import is_gone
from ..system.loop import in_background, within
from ..system.machine.resources import allow_many_files
from .agents import Agents
from .checkpoints.resumption import Resumption
from .checkpoints.saving import Saving
from .deadlines import Deadlines
from .faults import power
from .faults.network import NetFaults
from .host_commands import HostCommand, HostCommands
from .job_log import JobLog
from .links import Links
from .result import ended
from .server import Server
from .vm_states import VmStates

if TYPE_CHECKING:
    from ..tasks.server import TaskServer
    from .stack import Conductor

_DIRECTORY_CHECK_SECONDS = 5
_PUBLISHING_SECONDS = 30


class Launcher:
    """Runs a cluster on one loop, in `run`. The `on_` methods and `job` are for any thread."""

    def __init__(
        self,
        allocation: Allocation,
        plan: Plan,
        commands: Sequence[HostCommand],
        attached: bool,
        reporter: Reporter,
        batch: BatchWork | None = None,
    ) -> None:
        self._allocation = allocation
        self._directory = allocation.directory
        self.plan = plan
        self._commands = commands
        self._reporter = reporter
        self._log = JobLog(self._directory, reporter)
        stack = plan.request.stack
        has_last_word = bool(stack and stack.exit_code_from)  # that service counts as a command
        self._life = Lifecycle(allocation.job.vm_count, len(commands) + has_last_word)
        self.conductor: Conductor | None = None
        if stack:
            from . import stack as conducting

            is_work = not commands and bool(has_last_word or (batch and batch.token))
            facts = self._life, self._log, self._directory, is_work
            self.conductor = conducting.Conductor(stack, *facts)
        self._life.pending = allocation.job.state is State.PENDING
        end_script = partial(self.warn_ranks, signal.SIGTERM, True) if plan.request.ckpt else None
        self._running = HostCommands(allocation, attached, self._on_exit, reporter, end_script)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: self._on_bug(context.get("exception")))
        self._changed, self._ready = asyncio.Event(), asyncio.Event()
        self._agents: Agents | None = None
        self.tasks: TaskServer | None = None  # from its first client on
        self._task_counts: Mapping[str, int] = {}
        self._deadlines = Deadlines(allocation, self._life, self._log, plan.boot_timeout)
        self.job = allocation.job
        self.grace = plan.grace
        self.open_store = allocation.open_store
        self.drive_fault = ""  # why drives may lack data, once the job has ended
        self.on_ready: Callable[[Job], object] | None = None  # in a thread, before any command
        self._settled = threading.Event()  # ready, or released
        self.released = threading.Event()
        self._start = Resumption(allocation, self._log, plan, batch or BatchWork())
        self.saving = Saving(self, allocation, self._log, self._start)
        self.net = NetFaults(self)
        self.vm_states = VmStates(allocation, self._life, self._log)
        self._unpublished: list[asyncio.Event] = []  # each is set by the next publication

    def on_end(self, ending: Ending) -> None:
        self._post(self.saving.hear, ending)
        self._post(self._life.end, ending)

    def on_limit(self, at: float) -> None:
        self._post(self.saving.set_limit, "scheduler", at)

    def on_eviction(self, occasion: str) -> None:
        self._post(self._evict, occasion)

    def on_notice(self, text: str) -> None:
        self._post(self._log.notice, text)

    def on_signal(self, number: int) -> None:
        self._post(self._pass_on, number)

    def warn_ranks(self, number: int, is_for_script: bool = False) -> None:
        self._post(lambda: self._agents.warn(number, is_for_script) if self._agents else None)

    def on_turn(self, waiting: bool) -> None:
        self._post(self._take_turn, waiting)

    def run(self) -> Job:
        """Return the job once it has ended and is released."""
        with ExitStack() as last, ExitStack() as held:
            last.callback(self.released.set)
            last.callback(self._settled.set)
            held.callback(self._release)
            try:
                last.callback(DebugFile(self._directory.debug_logs / "launcher.log").close)
                self._loop.run_until_complete(self._live(held))
            except Exception as error:  # whatever went wrong, the cluster is released
                self._fail(error)
        return self.job

    def await_ready(self) -> bool:
        """Wait in another thread until the cluster is ready. Return False if it ends first."""
        self._settled.wait()
        return bool(self.job.started_at)

    # Operations on the whole cluster, for clients or for the launcher itself.

    @property
    def links(self) -> Links:
        """The way to the ranks of a running cluster."""
        if not self._agents or not self._life.ready:
            raise Unreachable(f"job {self.job.label} is not running.", cause=Cause.JOB_ENDING)
        return self._agents.links

    @property
    def placement(self) -> Placement:
        return self._allocation.placement

    async def record(self, text: str) -> None:
        """Add a line to the job's events, and return once it is in their file."""
        self._log.record(text)
        await asyncio.to_thread(self._log.write)

    async def follow_start(self, follower: Callable[[News], None]) -> None:
        self._log.follow(follower)
        try:
            await self._ready.wait()
        finally:
            self._log.followers.discard(follower)

    def end_as_saved(self, ending: Ending) -> None:
        self._life.end(ending)  # before its commands can fail
        self._running.dismiss()
        self._changed.set()

    async def show_changes(self, reports: Sequence[Reported]) -> None:
        """Return once the job's record and its events have those changes of its VMs."""
        await self.vm_states.catch_up(reports)
        if not self._life.ending:
            self._unpublished.append(published := asyncio.Event())
            self._changed.set()
            await within(_PUBLISHING_SECONDS, published)

    def note_snapshots(self, count: int) -> None:
        self._life.note_snapshots(count)
        self._changed.set()

    def task_server(self) -> "TaskServer":
        if not self.tasks:
            from ..tasks.server import TaskServer

            links, placement = self.links, self._allocation.placement
            slots = [self.plan.cpus(rank, slot) for rank, slot in enumerate(placement.slots)]
            facts = self.job, placement, slots, self._start.default_task_log, self._start.note_log
            self.tasks = TaskServer(*facts, self._count_tasks, self.on_notice)
            for rank, state in self._life.unusual.items():
                self.tasks.queue.on_vm_change(rank, state)
            links.carry_tasks(dict(zip(placement.hosts, self.tasks.queue.hosts, strict=True)))
        return self.tasks

    # The job's life.

    async def _live(self, held: ExitStack) -> None:
        self._log.record(f"starting {self.job.definition}")
        allocation, grace = self._allocation, self.grace
        server = Server(self, allocation.listener, allocation.placement.host_count)
        async with AsyncExitStack() as ending:  # its steps run from the last to the first
            ending.push_async_callback(server.close, grace)
            try:
                await asyncio.to_thread(allocation.begin, self)
                await self._until(lambda: bool(self._deadlines.begun))
                if not self._life.ending:
                    self.plan = await asyncio.to_thread(held.enter_context, self._start.holding())
                    self.net.faults = self.plan.faults
                    if self.conductor:
                        self.plan = replace(self.plan, echoes_services=self.conductor.is_work)
                        await self.conductor.begin(self.plan.ranks_off)
                        ending.push_async_callback(self.conductor.close)
                    self._deadlines.note_news()
                    introduced = partial(server.open_port, self._directory, allocation.ports)
                    agents = Agents(allocation, self.plan, self._on_event, introduced)
                    await agents.launch()
                    self._agents = self._deadlines.agents = agents
                    ending.push_async_callback(agents.stop)
                    ending.push_async_callback(asyncio.to_thread, self._conclude)
                    ending.push_async_callback(self._close_drives, agents)
                    if self.conductor:
                        on_wait = partial(self._note_shutdown, "stopping the services")
                        ending.push_async_callback(self.conductor.stop, agents, on_wait)
                    ending.push_async_callback(power.mend_for_end, self)
                    ending.push_async_callback(self._close_tasks)
                    ending.push_async_callback(server.close, grace)
                    ending.push_async_callback(asyncio.to_thread, self._running.stop, grace)
                    ending.push_async_callback(lambda: self.saving.stop(self._life.result()[1]))
                    await self._until(lambda: False)
            except Exception as error:
                self._fail(error)
            self._reporter.progress(None if self._commands else "releasing the cluster")

    async def _until(self, is_done: Callable[[], bool]) -> None:
        """Publish each change, until the job ends or `is_done`."""
        while not self._life.ending and not is_done():
            await within(min(self._deadlines.seconds_left, _DIRECTORY_CHECK_SECONDS), self._changed)
            self._changed.clear()
            for path in (self._allocation.cluster_dir, self._directory.path / RECORD):
                if await asyncio.to_thread(is_gone, path):  # nobody could reach the job, or end it
                    self._life.end(lifecycle.failed(f"{path} was removed.", Cause.OTHER))
            await self._deadlines.enforce()
            await self._publish()
        if self._life.ending:  # it may have come during the last publication
            self.vm_states.note_ending()
            await self._publish()

    async def _publish(self) -> None:
        life, before = self._life, self.job
        if life.ready and not life.ending and not self.saving.has_begun:
            await self.saving.begin()
        is_starting = life.state is State.RUNNING and not before.started_at
        if is_starting:
            self._log.record("ready")
            self._log.is_starting = False
        self.job = replace(
            before,
            state=life.state,
            vm_states={str(rank): state for rank, state in life.unusual.items()},
            started_at=time.time() if is_starting else before.started_at,
            tasks=self._task_counts,
        )
        awaited, self._unpublished = self._unpublished, []
        await asyncio.to_thread(self._write, self.job != before)
        for published in awaited:
            published.set()
        if is_starting and self._agents:
            self._reporter.progress(None)
            self._ready.set()
            if self.on_ready:
                await asyncio.to_thread(self.on_ready, self.job)
            for command in self._commands:
                await asyncio.to_thread(self._running.start, command)
            self._settled.set()
            allow_many_files()  # only now, since the commands inherit the limit
            self._agents.watch()

    def _write(self, is_changed: bool) -> None:
        self._log.write()
        try:
            if is_changed:
                self._allocation.update(self.job)
        except VclustError as error:
            self.on_notice(str(error))

    async def _close_tasks(self) -> None:
        if self.tasks:
            await self.tasks.close()

    async def _close_drives(self, agents: Agents) -> None:
        if self._life.ready:
            on_wait = partial(self._note_shutdown, "shutting down the VMs that have drives")
            self.drive_fault = await agents.close_drives(on_wait)

    async def _note_shutdown(self, doing: str) -> None:
        self._reporter.progress(doing)
        with ignored(VclustError):
            await asyncio.to_thread(self._directory.shutting_down_at.write, time.time(), False)

    def _result(self) -> tuple[Job, bool]:
        """The job as it has ended, and whether it is to start again."""
        job = replace(self.job, tasks=self._task_counts)
        has_tasks_left = bool(self.tasks and self.tasks.unfinished)
        job = ended(job, self._life, self._allocation, has_tasks_left, self.drive_fault)
        assert self._life.ending
        job, goes_on = self.saving.conclude(job, self._life.ending)
        return job, goes_on and not self.drive_fault

    def _conclude(self) -> None:
        with ignored(VclustError):
            self._allocation.conclude(self._result()[0])

    def _release(self) -> None:
        job, goes_on = self._result()
        self.job = job
        result = f"{job.state}, with status {job.exit_status}"
        self._log.record(f"{result}: {job.reason}" if job.reason else result)
        self._log.write()
        try:
            (self._allocation.release_to_restart if goes_on else self._allocation.release)(job)
        except (VclustError, OSError) as error:
            self._reporter.notice(describe(error))
        self._reporter.progress(None)

    # What happens meanwhile.

    def _post(self, function: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)
        self._loop.call_soon_threadsafe(self._changed.set)

    def _evict(self, occasion: str) -> None:
        self.saving.evict(occasion)
        if not self._life.ready:
            self._life.end(lifecycle.imposed(f"it lost its hosts {occasion}"))

    def _on_exit(self, command: HostCommand, status: int) -> None:
        """In a thread. A host command that an eviction has ended runs again at the next start."""
        if command.is_relay and status == VclustError.status:
            self._post(lambda: in_background(self._lose_script()))
        elif command.is_relay or not self._allocation.is_evicted(self):
            self._post(self._life.command_ended, status)

    async def _lose_script(self) -> None:
        self._life.command_ended(VclustError.status, await self.vm_states.explain_script())
        self._changed.set()

    def _fail(self, error: BaseException) -> None:
        debug("the launcher fails: %r", error)
        if isinstance(error, VclustError | OSError):
            self._life.end(lifecycle.failed(describe(error), cause_of(error)))
        else:
            self._life.end(lifecycle.failed(f"its launcher failed: {error!r}", Cause.BUG))

    def _on_bug(self, error: BaseException | None) -> None:
        """End the job after an unexpected error, which could leave clients waiting for ever."""
        if error and not isinstance(error, VclustError):  # that was for a client that has left
            self._post(self._fail, error)

    def _pass_on(self, number: int) -> None:
        if self._running.have_begun:
            self._running.send_signal(number)
        elif number in signals.ENDING:
            self._life.end(lifecycle.signalled(number))

    def _take_turn(self, waiting: bool) -> None:
        self._life.pending = waiting
        if waiting:
            self._log.progress("waiting for cores")
        else:
            self._deadlines.begin()
            self._show_boots()
            self.saving.set_limit("launcher", self._deadlines.time_limit)

    def _count_tasks(self, counts: Mapping[str, int]) -> None:
        self._task_counts = counts
        self._changed.set()

    def _on_event(self, event: events.Event) -> None:
        self._deadlines.note_news()
        if isinstance(event, events.Failed):
            self.saving.host_lost.set()
        if self._life.ending:
            return
        self._changed.set()
        match event:
            case events.VmChanged(rank, state):
                self.vm_states.hear(event)
                if self.tasks and not self._life.ending:
                    self.tasks.queue.on_vm_change(rank, state)
                self._show_boots()
            case events.ServiceChanged() if self.conductor and self._agents:
                self._agents.release_services(self.conductor.hear(event))
                self._show_boots()
            case events.VmCrashed():
                self.vm_states.hear_crash(event)
            case Working(text):
                self._log.progress(text)
            case Notice(text):
                self._log.notice(text)
            case events.Vanished(rank, path):
                self._log.vanished(rank, path)
            case events.Signalled(number=number):
                self._running.send_signal(number)
            case events.TimeIsUp():
                self._life.end(lifecycle.TIMED_OUT)
            case events.Failed(reason, cause):
                self.on_end(lifecycle.failed(reason, cause))  # after any cause that has been posted

    def _show_boots(self) -> None:
        if not self._life.ready:
            self._log.progress(f"starting: {self._life.booted_count} of {self.job.vm_count} ready")
        elif self.conductor and self._life.awaits_services:
            self._log.progress(self.conductor.progress)
