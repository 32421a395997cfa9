"""Saves a launcher's cluster, and says whether its job is to start again."""

import asyncio
import shlex
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Cause, VclustError
from ...model.lifecycle import Ending
from ...model.report import Reporter
from ...model.states import State
from ...model.units import format_bytes, format_duration
from ...node.messages import MeasureVms
from ...system.loop import within
from .resumption import moment

if TYPE_CHECKING:
    from ..cluster import Cluster
    from .autosave import Autosaver

_CAUSE_SECONDS = 5
_HOST_CAUSES = (Cause.HOST, Cause.NODE_AGENT)


class Saving:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._log = log = cluster.log
        self._start = start = cluster.start
        self.turn = asyncio.Lock()  # of checkpoints, snapshots and rewinds
        self._watching: asyncio.Task[None] | None = None
        self._has_saved_to_go_on = self._has_lost_host = self._is_cancelled = False
        self.host_lost = asyncio.Event()
        self.has_begun = False
        self._autosaver: Autosaver | None = None  # if the job has --ckpt
        if start.own:
            from . import autosave

            steps = self._save_own, self._measure, cluster.on_end
            self._autosaver = autosave.Autosaver(start.plan.request, start.plan.grace, log, *steps)

    async def begin(self) -> None:
        """Call it once the VMs run, and before any command does."""
        self.has_begun = True
        if self._autosaver:
            await self._autosaver.check()
        await self._start.take_up(self._cluster.task_server)
        if self._autosaver:
            self._watching = asyncio.create_task(self._autosaver.run())
            self._watching.add_done_callback(lambda task: task.cancelled() or task.result())

    def set_limit(self, source: str, at: float) -> None:
        if self._autosaver:
            self._autosaver.set_limit(source, at)

    def evict(self, occasion: str) -> None:
        if self._autosaver:
            self._autosaver.evict(occasion)

    def hear(self, ending: Ending) -> None:
        """Note a cause to end, also one that comes too late to be the job's."""
        self._is_cancelled |= ending == lifecycle.CANCELLED
        if ending.cause in _HOST_CAUSES:
            self.host_lost.set()

    def give_up(self) -> None:
        """Save no more, and drop a save that is under way."""
        if self._watching:
            self._watching.cancel()

    async def stop(self, status: int) -> None:
        """Call it when the job begins to end, with that status."""
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
            if status == VclustError.status:  # a lost script can be the first sign of a lost host
                await within(_CAUSE_SECONDS, self.host_lost)
            self._has_lost_host = self.host_lost.is_set()

    async def checkpoint(
        self,
        directory: Path,
        goes_on: bool,
        reporter: Reporter,
        on_saved: Callable[[int, bool], Awaitable[None]] | None = None,
        is_new: bool = False,
        is_inside: bool = False,
        occasion: str = "",
    ) -> None:
        """Save the cluster. After a failure, a directory that `is_new` is removed.

        Before the job ends or goes on, `on_saved` gets the size, and whether work is unfinished.
        If the caller `is_inside` the job, its host command has chosen to end here.
        """
        from .writer import CheckpointWriter

        cluster, start = self._cluster, self._start
        async with self.turn:
            begun = time.monotonic()
            writer = CheckpointWriter(cluster, start.plan, reporter)
            async with writer.begun(directory, is_new):
                size = await writer.write(start.batch, goes_on)
                pause = f", with a pause of {writer.pause_seconds:.2f} s" if goes_on else ""
                took = f"in {time.monotonic() - begun:.2f} s{pause}"
                self._log.record(f"saved {format_bytes(size)} to {directory} {took}")
                if directory == start.own:
                    start.saved_at = time.time()
                cuts_command = start.batch.has_host_command and not is_inside
                is_unfinished = writer.is_unfinished or cuts_command or bool(start.own)
                is_unfinished |= bool(cluster.conductor and cluster.conductor.is_unfinished)
                if on_saved:
                    await on_saved(size, is_unfinished)
                if not goes_on:
                    self._has_saved_to_go_on = bool(occasion)
                    cluster.end_as_saved(
                        _ending(self._next_command(directory), occasion, is_unfinished)
                    )
                    await writer.retire()

    def conclude(self, job: Job, ending: Ending) -> tuple[Job, bool]:
        """The result of a job, with what has become of its work; and whether to start it again."""
        if not self._autosaver or job.state is State.COMPLETED:
            return job, False
        is_saved, has_lost_host = ending.cause is Cause.CHECKPOINTED, self._has_lost_host
        has_finished = ending.cause is Cause.FINISHED and not has_lost_host
        is_over = has_finished or ending.cause is Cause.CANCELLED
        is_cut_short = not is_over and (has_lost_host or bool(self._autosaver.eviction))
        goes_on = self._has_saved_to_go_on if is_saved else is_cut_short
        if goes_on and self._is_cancelled:
            return job.as_cancelled(), False
        reasons = [job.reason.rstrip(".")]
        if not is_saved and not is_over:
            reasons += [self._autosaver.fault, self._what_stands()]
        most = self._start.plan.request.restarts_allowed
        if goes_on and self._cluster.allocation.restarts >= most:
            goes_on = False
            reasons.insert(0, f"it has had all {most} restarts of --max-restarts" if most else "")
        return replace(job, reason="; ".join(filter(None, reasons))), goes_on

    def _what_stands(self) -> str:
        if not (at := self._start.saved_at):
            return "it has no checkpoint" if self._watching else ""
        return f"its checkpoint of {moment(at)} stands: {self._next_command(self._start.own)}"

    def _next_command(self, directory: Path | None) -> str:
        """The command that goes on with its work, under the same time limit."""
        limit, words = self._cluster.job.time_limit, ["vclust", "batch", "-r", str(directory)]
        words += ["-t", format_duration(limit)] if limit else []
        return shlex.join(words)

    async def _save_own(self, occasion: str) -> None:
        assert self._start.own
        await asyncio.to_thread(self._start.check_owner, self._start.own)
        await self.checkpoint(self._start.own, not occasion, Reporter(), occasion=occasion)

    async def _measure(self) -> float:
        call = MeasureVms([*range(self._cluster.job.vm_count)], str(self._start.own))
        return max(await self._cluster.links.ask(call, "", Reporter()))


def _ending(next_command: str, occasion: str, is_unfinished: bool) -> Ending:
    if not is_unfinished:
        return lifecycle.CHECKPOINTED
    saved = f"it was saved {occasion or 'as a checkpoint'} with its work unfinished"
    return lifecycle.saved_unfinished(f"{saved}. Go on with: {next_command}")
