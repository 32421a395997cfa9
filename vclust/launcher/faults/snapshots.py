"""A cluster's snapshots. Each step of taking one, or of a rewind, is done on all hosts at once."""

import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from ...jobs.vm_sets import fold
from ...model.errors import UsageError, VclustError, nearest
from ...model.report import Reporter
from ...model.request import check_name
from ...model.tasks.task import UNFINISHED
from ...model.text import quoted
from ...model.units import format_bytes
from ...node import messages
from ...protocol.net_calls import NetFault
from ...protocol.vm_calls import (
    DeleteSnapshot,
    ListSnapshots,
    Rewind,
    SnapshotCalls,
    SnapshotInfo,
    TakeSnapshot,
)
from ...system.debug_log import ignored
from ...system.loop import uninterrupted
from ..agents import name_some
from ..checkpoints.writer import lost_commands

if TYPE_CHECKING:
    from ..cluster import Cluster

MAX_SNAPSHOTS = 64


class _Snapshot(NamedTuple):
    number: int  # by which the hosts know it
    info: SnapshotInfo
    faults: tuple[NetFault, ...]


class Snapshots:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self._ranks = list(range(cluster.job.vm_count))
        self._kept: dict[str, _Snapshot] = {}
        self._numbers = itertools.count(1)  # of snapshots and rewinds

    async def answer(self, call: SnapshotCalls, reporter: Reporter) -> object:
        if isinstance(call, ListSnapshots):
            return [it.info for it in self._kept.values()]
        async with self._cluster.saving.turn:
            match call:
                case TakeSnapshot(name):
                    return await self._take(name, reporter)
                case DeleteSnapshot(name):
                    await uninterrupted(self._delete(name, reporter))
                case Rewind(name, cancels_tasks):  # half a rewind would be of no use to anybody
                    await uninterrupted(self._rewind(name, cancels_tasks, reporter))
        return None

    async def _take(self, name: str, reporter: Reporter) -> SnapshotInfo:
        self._check_new(name)
        cluster, ranks, number = self._cluster, self._ranks, next(self._numbers)
        ask = cluster.links.ask
        async with self._without_work(cancels_tasks=False):
            try:
                lost = await ask(messages.HoldForSnapshot(ranks), "pausing", reporter)
                taken_at, faults = time.time(), cluster.net.faults
                await ask(messages.CaptureSnapshot(ranks), "saving", reporter)
                size = sum(await ask(messages.KeepSnapshot(ranks, number), "resuming", reporter))
            except BaseException:
                with ignored(VclustError):
                    await uninterrupted(ask(messages.DropSnapshot(ranks, number), "", Reporter()))
                raise
        info = SnapshotInfo(name=name, taken_at=taken_at, bytes=size)
        self._kept[name] = _Snapshot(number, info, faults)
        cluster.note_snapshots(len(self._kept))
        if text := lost_commands(lost, "rewind"):
            reporter.notice(text)
        self._name_mounts(reporter, "are the host's, and no rewind takes them back")
        await cluster.record(f"snapshot {name} was taken, of {format_bytes(size)}")
        return info

    async def _delete(self, name: str, reporter: Reporter) -> None:
        call = messages.DropSnapshot(self._ranks, self._find(name).number)
        del self._kept[name]
        await self._cluster.record(f"snapshot {name} was deleted")
        try:
            await self._cluster.links.ask(call, "deleting", reporter)
        finally:
            self._cluster.note_snapshots(len(self._kept))

    async def _rewind(self, name: str, cancels_tasks: bool, reporter: Reporter) -> None:
        cluster, ranks, snapshot = self._cluster, self._ranks, self._find(name)
        ask, doing = cluster.links.ask, f"rewinding to {name}"
        async with self._without_work(cancels_tasks):
            try:
                await ask(messages.ReserveForRewind(ranks, snapshot.number), doing, reporter)
                await ask(messages.StopForRewind(ranks, name), doing, reporter)
                await cluster.record(doing)
                await ask(messages.LoadSnapshot(ranks, next(self._numbers)), doing, reporter)
                await cluster.net.put_back(snapshot.faults)
                reports = await ask(messages.RunRewound(ranks), doing, reporter)
            except VclustError:
                with ignored(VclustError):
                    await ask(messages.EndRewind(ranks), doing, reporter)
                raise
            await cluster.show_changes(reports)
        self._name_mounts(reporter, "are the host's, and have not gone back")

    @asynccontextmanager
    async def _without_work(self, cancels_tasks: bool) -> AsyncIterator[None]:
        """The job counts on its script's and its tasks' results, which a rewind would lose."""
        cluster = self._cluster
        if hosts := [it for it in self._ranks if not cluster.placement.slots[it].is_vm]:
            raise UsageError(
                f"{fold(hosts)}: a host rank cannot be rewound.",
                "A hostfs VM runs the host's programs too.",
            )
        if cluster.plan.script_key:
            raise UsageError(
                "the job's script runs in vm0, and a rewind would lose it.",
                "Give it with -E, or after --, to run it beside the cluster.",
            )
        if not (tasks := cluster.tasks):
            yield
            return
        async with tasks.held():
            if cancels_tasks:
                tasks.queue.cancel([it for it in tasks.queue.tasks.values() if not it.has_ended])
            elif any(map(tasks.queue.counts.get, UNFINISHED)):
                raise UsageError(
                    "the job has unfinished tasks, and its queue cannot be rewound.",
                    "Use `vclust task wait` or `vclust task cancel` first.",
                )
            yield

    def _name_mounts(self, reporter: Reporter, verdict: str) -> None:
        mounts = (it for spec in self._cluster.plan.all_specs for it in spec.mounts)
        if places := sorted({it.guest for it in mounts if not it.read_only}):
            reporter.notice(f"the files in {name_some(places)} {verdict}")

    def _check_new(self, name: str) -> None:
        check_name(name, "a snapshot's name")
        if name in self._kept:
            raise UsageError(
                f"there is a snapshot {name} already.",
                f"Choose another name, or run: vclust snapshot delete {name}",
            )
        if len(self._kept) >= MAX_SNAPSHOTS:
            raise UsageError(
                f"the job is at its limit of {MAX_SNAPSHOTS} snapshots.", "Delete one."
            )

    def _find(self, name: str) -> _Snapshot:
        if name not in self._kept:
            advice = (
                nearest(name, self._kept) if self._kept else "`vclust snapshot take` makes one."
            )
            raise UsageError(f"there is no snapshot {quoted(name)}.", advice)
        return self._kept[name]
