"""The life of one cluster, from its allocation to its release."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial

from msgspec.structs import replace

from ..batch.allocation import Allocation
from ..checkpoints.work import BatchWork
from ..jobs.directory import RECORD
from ..jobs.record import Job
from ..model import lifecycle
from ..model.errors import Cause, VclustError, cause_of
from ..model.lifecycle import Ending
from ..model.report import Reporter, describe
from ..node.plan import Plan
from ..protocol import events
from ..system import signals
from ..system.debug_files import DebugFile
from ..system.debug_log import debug, ignored
from ..system.files import is_gone
from ..system.loop import in_background, within
from ..system.machine.resources import allow_many_files
from .agents import Agents
from .cluster import Cluster
from .deadlines import Deadlines
from .faults import power
from .host_commands import HostCommand, HostCommands
from .job_log import JobLog
from .result import result_of
from .server import Server

_DIRECTORY_CHECK_SECONDS = 5


class Launcher:
    """Runs a cluster on one loop, in `run`. The other public methods are for any thread."""

    def __init__(
        self,
        allocation: Allocation,
        plan: Plan,
        commands: Sequence[HostCommand],
        attached: bool,
        reporter: Reporter,
        batch: BatchWork,
    ) -> None:
        self._allocation = allocation
        self._directory = allocation.directory
        self._commands = commands
        self._reporter = reporter
        self._log = JobLog(self._directory, reporter)
        end_script = partial(self.warn_ranks, signal.SIGTERM, True) if plan.request.ckpt else None
        self._running = HostCommands(allocation, attached, self._on_exit, reporter, end_script)
        cluster = Cluster(allocation, plan, batch, self._log, self._running, len(commands))
        cluster.loop.set_exception_handler(lambda _, facts: self._on_bug(facts.get("exception")))
        self._cluster, self._life, self._post = cluster, cluster.life, cluster.post
        self._deadlines = Deadlines(allocation, self._life, self._log, plan.boot_timeout)
        self.grace = plan.grace
        self.drive_fault = ""  # why drives may lack data, once the job has ended
        self.on_ready: Callable[[Job], object] | None = None  # in a thread, before any command
        self._settled = threading.Event()  # ready, or released
        self.released = threading.Event()

    @property
    def job(self) -> Job:
        return self._cluster.job

    def on_end(self, ending: Ending) -> None:
        self._cluster.on_end(ending)

    def on_limit(self, at: float) -> None:
        self._post(self._cluster.saving.set_limit, "scheduler", at)

    def on_eviction(self, occasion: str) -> None:
        self._post(self._evict, occasion)

    def on_notice(self, text: str) -> None:
        self._cluster.on_notice(text)

    def on_signal(self, number: int) -> None:
        self._post(self._pass_on, number)

    def warn_ranks(self, number: int, is_for_script: bool = False) -> None:
        self._post(self._warn, number, is_for_script)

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
                self._cluster.loop.run_until_complete(self._live(held))
            except Exception as error:  # whatever went wrong, the cluster is released
                self._fail(error)
        return self.job

    def await_ready(self) -> bool:
        """Wait in another thread until the cluster is ready. Return False if it ends first."""
        self._settled.wait()
        return bool(self.job.started_at)

    # The job's life.

    async def _live(self, held: ExitStack) -> None:
        self._log.record(f"starting {self.job.definition}")
        cluster = self._cluster
        server = Server(cluster)
        async with AsyncExitStack() as ending:  # its steps run from the last to the first
            ending.push_async_callback(server.close, self.grace)
            try:
                await asyncio.to_thread(self._allocation.begin, self)
                await self._until(lambda: bool(self._deadlines.begun))
                if not self._life.ending:
                    await self._start(server, held, ending)
                    await self._until(lambda: False)
            except Exception as error:
                self._fail(error)
            self._reporter.progress(None if self._commands else "releasing the cluster")

    async def _start(self, server: Server, held: ExitStack, ending: AsyncExitStack) -> None:
        """Start the node agents, and lay down the steps of the job's end."""
        cluster, conductor, grace = self._cluster, self._cluster.conductor, self.grace
        cluster.plan = await asyncio.to_thread(held.enter_context, cluster.start.holding())
        cluster.net.faults = cluster.plan.faults
        if conductor:
            cluster.plan = replace(cluster.plan, echoes_services=conductor.is_work)
            await conductor.begin(cluster.plan.ranks_off)
            ending.push_async_callback(conductor.close)
        self._deadlines.note_news()
        agents = Agents(self._allocation, cluster.plan, self._on_event, server.open_port)
        await agents.launch()
        cluster.agents = self._deadlines.agents = agents
        ending.push_async_callback(agents.stop)
        ending.push_async_callback(asyncio.to_thread, self._conclude)
        ending.push_async_callback(self._close_drives, agents)
        if conductor:
            on_wait = partial(self._note_shutdown, "stopping the services")
            ending.push_async_callback(conductor.stop, agents, on_wait)
        ending.push_async_callback(power.mend_for_end, cluster)
        ending.push_async_callback(self._close_tasks)
        ending.push_async_callback(server.close, grace)
        ending.push_async_callback(asyncio.to_thread, self._running.stop, grace)
        ending.push_async_callback(lambda: cluster.saving.stop(self._life.result()[1]))

    async def _until(self, is_done: Callable[[], bool]) -> None:
        """Publish each change, until the job ends or `is_done`."""
        changed = self._cluster.changed
        while not self._life.ending and not is_done():
            await within(min(self._deadlines.seconds_left, _DIRECTORY_CHECK_SECONDS), changed)
            changed.clear()
            for path in (self._allocation.cluster_dir, self._directory.path / RECORD):
                if await asyncio.to_thread(is_gone, path):  # nobody could reach the job, or end it
                    self._life.end(lifecycle.failed(f"{path} was removed.", Cause.OTHER))
            await self._deadlines.enforce()
            await self._advance()
        if self._life.ending:  # it may have come during the last publication
            self._cluster.vm_states.note_ending()
            await self._advance()

    async def _advance(self) -> None:
        """Publish the job's state, and begin its work when that is due."""
        cluster = self._cluster
        if self._life.ready and not self._life.ending and not cluster.saving.has_begun:
            await cluster.saving.begin()
        if await cluster.publish() and cluster.agents:
            self._reporter.progress(None)
            cluster.ready.set()
            if self.on_ready:
                await asyncio.to_thread(self.on_ready, self.job)
            for command in self._commands:
                await asyncio.to_thread(self._running.start, command)
            self._settled.set()
            allow_many_files()  # only now, since the commands inherit the limit
            cluster.agents.watch()

    async def _close_tasks(self) -> None:
        if self._cluster.tasks:
            await self._cluster.tasks.close()

    async def _close_drives(self, agents: Agents) -> None:
        if self._life.ready:
            on_wait = partial(self._note_shutdown, "shutting down the VMs that have drives")
            self.drive_fault = await agents.close_drives(on_wait)

    async def _note_shutdown(self, doing: str) -> None:
        self._reporter.progress(doing)
        with ignored(VclustError):
            await asyncio.to_thread(self._directory.shutting_down_at.write, time.time(), False)

    def _conclude(self) -> None:
        with ignored(VclustError):
            self._allocation.conclude(result_of(self._cluster, self.drive_fault)[0])

    def _release(self) -> None:
        job, goes_on = result_of(self._cluster, self.drive_fault)
        self._cluster.job = job
        result = f"{job.state}, with status {job.exit_status}"
        self._log.record(f"{result}: {job.reason}" if job.reason else result)
        self._log.write()
        try:
            (self._allocation.release_to_restart if goes_on else self._allocation.release)(job)
        except (VclustError, OSError) as error:
            self._reporter.notice(describe(error))
        self._reporter.progress(None)

    # What happens meanwhile.

    def _evict(self, occasion: str) -> None:
        self._cluster.saving.evict(occasion)
        if not self._life.ready:
            self._life.end(lifecycle.imposed(f"it lost its hosts {occasion}"))

    def _on_exit(self, command: HostCommand, status: int) -> None:
        """In a thread. A host command that an eviction has ended runs again at the next start."""
        if command.is_relay and status == VclustError.status:
            self._post(lambda: in_background(self._lose_script()))
        elif command.is_relay or not self._allocation.is_evicted(self):
            self._post(self._life.command_ended, status)

    async def _lose_script(self) -> None:
        if not self._life.ending:  # a checkpoint without the script must not replace the last
            self._cluster.saving.give_up()
        self._life.command_ended(VclustError.status, await self._cluster.vm_states.explain_script())
        self._cluster.changed.set()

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

    def _warn(self, number: int, is_for_script: bool) -> None:
        if self._cluster.agents:
            self._cluster.agents.warn(number, is_for_script)

    def _take_turn(self, waiting: bool) -> None:
        self._life.pending = waiting
        if waiting:
            self._log.progress("waiting for cores")
        else:
            self._deadlines.begin()
            self._cluster.show_progress()
            self._cluster.saving.set_limit("launcher", self._deadlines.time_limit)

    def _on_event(self, event: events.Event) -> None:
        self._deadlines.note_news()
        self._cluster.hear(event)
