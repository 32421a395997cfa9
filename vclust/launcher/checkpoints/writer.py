"""Takes all hosts through the steps of a checkpoint, each step on all before the next."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...checkpoints import store
from ...checkpoints.work import BatchWork, KeptQueue, RankWork, Work
from ...guest.command import LOST
from ...images import leases
from ...jobs.shared_storage import check_shared
from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.report import Reporter
from ...model.request import Use
from ...model.tasks.task import UNFINISHED
from ...node import messages
from ...node.plan import Plan
from ...protocol.calls import RankCall
from ...protocol.envelope import Result
from ...system.debug_log import ignored
from ...system.directories import host_name
from ...system.files import sync
from ...system.loop import in_thread, uninterrupted
from ...system.privacy import make_private
from ...tasks import saving
from ...vm.boot.hostfs import HostfsBoot
from ...vm.devices import Drive

if TYPE_CHECKING:
    from ..cluster import Cluster

_MAX_NAMED = 20


def shared_directory(witness: str) -> Path:
    """The directory of a client's file, which this removes. A client may be on another host."""
    check_shared(path := Path(witness), host_name())
    path.unlink(missing_ok=True)
    return path.parent


class CheckpointWriter:
    """One checkpoint."""

    def __init__(self, cluster: "Cluster", plan: Plan, reporter: Reporter) -> None:
        self._links, self._tasks = cluster.links, cluster.task_server()
        # Answers come host by host, and a host's ranks need not be neighbours.
        self._ranks = sorted(range(cluster.job.vm_count), key=cluster.placement.host_index)
        self._job, self._states = cluster.allocation.directory, cluster.vm_states
        self._plan, self._net = plan, cluster.net
        self._reporter = reporter
        self._is_retired = False
        self._held = AsyncExitStack()  # what keeps the queue still
        self.is_unfinished = False  # it has saved a script that runs, or tasks that have not ended
        self.pause_seconds = 0.0

    @asynccontextmanager
    async def begun(self, directory: Path, is_new: bool) -> AsyncIterator[None]:
        """The block for the other methods. At its end the VMs go on, unless they are retired."""
        held = ExitStack()
        try:
            begin = asyncio.to_thread(_begin, directory, is_new, self._job.path, held)
            with os_errors_as(VclustError, f"cannot write {directory}"):
                self._files = await uninterrupted(begin)
            yield
        except BaseException:
            with ignored(VclustError):
                await uninterrupted(self._end())
            raise
        else:
            await uninterrupted(self._end())
        finally:
            await in_thread(held.close)

    async def write(self, batch: BatchWork, goes_on: bool) -> int:
        """Write the checkpoint, and return its size in bytes."""
        if batch.guest_script and self._states.of(0).is_off:  # the script's status has gone with it
            raise UsageError("vm0, which had the job's script, is off.")
        ranks, files, plan = self._ranks, self._files, self._plan
        lost = await self._ask(messages.CheckVms(ranks, str(files), goes_on), "checking")
        if text := lost_commands(lost, "restore"):
            self._reporter.notice(text)
        await self._ask(messages.PrepareVms(ranks), "saving")
        begun = time.monotonic()
        work = await self._capture(batch)
        if goes_on:
            await self._ask(messages.ResumeVms(ranks), "saving")
            await self._held.aclose()
        self.pause_seconds = time.monotonic() - begun
        by_rank = dict(zip(ranks, await self._ask(messages.WriteVms(ranks), "saving"), strict=True))
        written = [by_rank[rank] for rank in sorted(ranks)]
        await self._ask(messages.SealFiles(ranks), "saving")
        vms, work = [it.vm for it in written], self._with_ranks(work, [it.work for it in written])

        def commit() -> int:
            with os_errors_as(VclustError, f"cannot write {files.parent}"):
                return store.commit(files, plan.request, vms, self._with_files(work))

        size = await in_thread(commit)
        self._reporter.progress(None)
        if goes_on and any(vm.spec.all(Drive) and not vm.state.is_off for vm in vms):
            self._reporter.notice("it can be restored only until a persistent drive is written to")
        return size

    async def retire(self) -> None:
        self._is_retired = True
        self._tasks.retire()

        async def stop() -> None:
            with ignored(VclustError):  # the job ends in any case
                await self._links.ask(messages.RetireVms(self._ranks), "ending", Reporter())
                await asyncio.to_thread(store.note_stop, self._files)

        await uninterrupted(stop())

    async def _ask(self, call: RankCall[Result], doing: str) -> list[Result]:
        return await self._links.ask(call, doing, self._reporter)

    async def _capture(self, batch: BatchWork) -> Work:
        tasks, plan = self._tasks, self._plan
        await self._held.enter_async_context(tasks.held())
        await self._ask(messages.HoldVms(self._ranks), "pausing")
        saved_at = time.time()
        await self._ask(messages.CaptureVms(self._ranks), "saving")
        self.is_unfinished = any(map(tasks.queue.counts.get, UNFINISHED))
        self._untaken = [pair for host in tasks.queue.hosts for pair in host.untaken]
        queue: KeptQueue | None = None
        if self.is_unfinished or plan.request.ckpt:  # else its logs are free for any other job
            is_hostfs = any(isinstance(spec.boot, HostfsBoot) for spec in plan.all_specs)
            queue = await saving.note(tasks.queue, tasks.submissions.default_log, is_hostfs)
        outputs = await asyncio.to_thread(self._output_sizes)
        return Work(saved_at, str(self._job.path), (), queue, batch, outputs, self._net.faults)

    def _with_ranks(self, work: Work, ranks: list[RankWork]) -> Work:
        for task, kept in self._untaken:
            rank = task.shares[0][0]
            ranks[rank] = replace(ranks[rank], attempts=(*ranks[rank].attempts, kept))
        if script := work.batch.guest_script:
            channel = ranks[0].channels.get(script.key)
            if not (channel and channel.result) or channel.result.outcome == LOST:
                self.is_unfinished = True
            elif not self._plan.request.ckpt:  # then no later job is a part of this one
                work = replace(work, batch=replace(work.batch, guest_script=None))
        return replace(work, ranks=tuple(ranks))

    def _with_files(self, work: Work) -> Work:
        for path, _ in work.outputs:
            with ignored(OSError):  # it may be a device
                sync(Path(path))
        queue = work.queue and saving.write(self._tasks.queue, work.queue, self._files)
        return replace(work, queue=queue)

    def _output_sizes(self) -> tuple[tuple[str, int], ...]:
        paths = self._job.outputs.read() or ()
        return tuple((it, os.path.getsize(it) if os.path.isfile(it) else 0) for it in paths)

    async def _end(self) -> None:
        async with self._held:
            if not self._is_retired:
                for text in await self._ask(messages.EndCheckpoint(self._ranks), "resuming"):
                    self._reporter.notice(text)


def lost_commands(commands: list[list[str]], event: str) -> str:
    """What to say of the commands of each VM that have no client after that event, if any."""
    if not (titles := [title for of_vm in commands for title in of_vm]):
        return ""
    if len(titles) > _MAX_NAMED:
        titles[_MAX_NAMED:] = [f"and {len(titles) - _MAX_NAMED} more"]
    head = f"after a {event} these run on, but their output and exit status are lost:"
    return "\n  ".join((head, *titles))


def _begin(directory: Path, is_new: bool, job_dir: Path, held: ExitStack) -> Path:
    store.check_place(directory)
    is_new, files = is_new or not directory.exists(), store.new_generation(directory)
    held.callback(store.discard, files, and_directory=is_new)
    # Another job that saves to the same directory must not take these files for old ones.
    held.enter_context(leases.claimed([Use(str(directory), files.name)], files.name, job_dir))
    return make_private(files, "Save to a place that can be private: guests hold the job's keys.")
