"""Takes one VM through the steps of a snapshot."""

import asyncio
import socket
from functools import partial
from pathlib import Path

from ....checkpoints.work import RankWork
from ....images.blobs import Progress
from ....model.errors import UsageError
from ....system.loop import uninterrupted
from ....vm.devices import Drive, VolumeDisk
from ...rank import Node
from ..rank import VmRank
from ..saving import disks
from ..saving.whole import OffVmSaver, WholeVmSaver
from .snapshot import VmSnapshot

_CHUNK = 1 << 20


def taker_for(node: Node, rank: int, vm: VmRank, progress: Progress) -> "AnyTaker":
    for drive in vm.starter.storage.spec.all(Drive):
        if not isinstance(drive, VolumeDisk):
            raise UsageError(
                f"{vm.name} has {drive.title}, which a rewind would overwrite.",
                "A --disk, or a Compose file's volume, goes back with a snapshot.",
            )
    return OffTaker(node, rank, vm) if vm.state.is_off else Taker(node, rank, vm, progress)


def _work_of(vm: VmRank) -> RankWork:
    return RankWork(services=tuple(it.keep() for it in vm.services.values()))


class OffTaker(OffVmSaver):
    def __init__(self, node: Node, rank: int, vm: VmRank) -> None:
        super().__init__(rank, vm)
        self.snapshot = VmSnapshot(node, vm.starter, vm.state)

    async def pause(self) -> None:
        self.snapshot.work = _work_of(self._vm)

    async def capture(self) -> None:
        await self.snapshot.copy_disks(self._vm.starter.storage)


class Taker(WholeVmSaver):
    _occasion = "the snapshot"

    def __init__(self, node: Node, rank: int, vm: VmRank, progress: Progress) -> None:
        super().__init__(node, rank, vm, progress)
        self.snapshot = VmSnapshot(node, vm.starter, vm.state)

    async def prepare(self) -> None:
        await uninterrupted(disks.merge(self._guest))
        await self._make_savable()

    async def pause(self) -> None:
        self._check_still_up()
        services = _work_of(self._vm).services
        kept, keys = self._session.kept() if self._session else {}, {it.key for it in services}
        self.snapshot.work = RankWork({k: it for k, it in kept.items() if k in keys}, services)
        self.snapshot.has_agent, self._is_paused = bool(self._session), True
        await self._guest.qemu.execute("stop")

    async def capture(self) -> None:
        path = self.snapshot.stream = self.snapshot.new_file()
        async with self._guest.qemu.migrating(without_memory=False) as stream:
            stream.settimeout(self._stall_seconds)
            await uninterrupted(asyncio.to_thread(partial(self._receive, stream, path)))
        await self.snapshot.copy_disks(self._resources.storage)

    def _receive(self, stream: socket.socket, path: Path) -> None:
        view = memoryview(bytearray(_CHUNK))
        with path.open("wb") as file:
            while size := stream.recv_into(view):
                if self._progress.abandoned.is_set():
                    raise InterruptedError
                self._progress.bytes += file.write(view[:size])


AnyTaker = Taker | OffTaker
