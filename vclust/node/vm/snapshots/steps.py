"""One host's part in taking a snapshot and in a rewind. `node/messages.py` has the steps."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from ....images.blobs import Progress
from ....model.errors import Cause, VclustError
from ....protocol.peer import SendUpdate
from ....protocol.vm_calls import Reported
from ....system.loop import uninterrupted
from ....vm.storage import scratch
from ... import messages
from ...control import ControlServer
from ...steps import AT_ONCE, each, reserve_all, writing
from ..rank import VmRank
from .rewinding import Rewinder
from .taking import AnyTaker, check_room, taker_for


class SnapshotSteps:
    """The steps that come on one connection. The snapshots themselves outlast it."""

    def __init__(self, server: ControlServer, vm_of: Callable[[int], VmRank]) -> None:
        self._server, self._node, self._vm = server, server.node, vm_of
        self._begun = AsyncExitStack()
        self._progress = Progress()
        self._takers: list[AnyTaker] = []
        self._rewinders: list[Rewinder] = []

    @property
    def _scratch(self) -> Path:
        return scratch.directory(self._node.settings)

    async def carry_out(self, step: messages.SnapshotSteps, send: SendUpdate) -> Sequence[object]:
        takers, rewinders, count = self._takers, self._rewinders, len(step.ranks)
        match step:
            case messages.HoldForSnapshot():
                return await self._hold(step.ranks)
            case messages.CaptureSnapshot() if takers:
                await each((it.pause() for it in takers), count)
                work = each((it.capture() for it in takers), AT_ONCE)
                await writing(work, str(self._scratch), self._progress, send)
            case messages.KeepSnapshot(number=number) if takers:
                kept = self._server.snapshots[number] = {it.rank: it.snapshot for it in takers}
                self._takers = []
                await self.undo()
                return [sum(it.size for it in kept.values())]
            case messages.DropSnapshot(number=number):
                await self.undo()
                for snapshot in self._server.snapshots.pop(number, {}).values():
                    snapshot.close()
            case messages.ReserveForRewind(number=number):
                await self._reserve(step.ranks, number)
            case messages.StopForRewind(name=name) if rewinders:
                await uninterrupted(each((it.stop(name) for it in rewinders), count))
            case messages.LoadSnapshot(era=era) if rewinders:
                if self._server.network:
                    await self._server.network.begin_era(era)
                work = each((it.load() for it in rewinders), count)
                await writing(work, str(self._scratch), Progress(), send)
            case messages.RunRewound() if rewinders:
                await each((it.run() for it in rewinders), count)
                await self.undo()
                return [Reported(rank, self._vm(rank).change_count) for rank in step.ranks]
            case messages.EndRewind():
                await self.undo()
            case _:
                raise VclustError("it was undone, as its connection was lost.", cause=Cause.HOST)
        return []

    async def undo(self) -> None:
        """Let go of the VMs, and drop a snapshot that has not been kept."""
        takers, self._takers, self._rewinders = self._takers, [], []
        try:
            await uninterrupted(self._begun.aclose())
        finally:
            for taker in takers:
                taker.snapshot.close()

    async def _hold(self, ranks: list[int]) -> list[list[str]]:
        self._progress = progress = Progress()
        self._takers = takers = [taker_for(self._node, it, self._vm(it), progress) for it in ranks]
        storages = [self._vm(it).starter.storage for it in ranks]
        check_room(self._scratch, storages)
        lost = await each((it.check() for it in takers), len(takers))
        await reserve_all(self._begun, [it.reserved() for it in takers])
        await each((it.prepare() for it in takers), len(takers))
        await each((it.hold() for it in takers), len(takers))
        return lost

    async def _reserve(self, ranks: list[int], number: int) -> None:
        for rank in ranks:
            async with (vm := self._vm(rank)).turn:
                self._begun.enter_context(vm.reserved())
            rewinder = Rewinder(self._node, rank, vm, self._server.snapshots[number][rank])
            self._begun.push_async_callback(rewinder.end)
            self._rewinders.append(rewinder)
