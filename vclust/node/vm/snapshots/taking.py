"""Takes one VM through the steps of a snapshot."""

import errno
import os
import shutil

from ....checkpoints.work import RankWork
from ....images.blobs import Progress
from ....model.errors import UsageError
from ....system.loop import uninterrupted
from ....vm.devices import Drive, VolumeDisk
from ....vm.qemu.process import QemuFailed
from ...rank import Node
from ..rank import VmRank
from ..saving import disks
from ..saving.whole import OffVmSaver, WholeVmSaver
from .snapshot import VmSnapshot

_HAS_FILE_URI = (8, 2)
_FULL = 1 << 20  # free bytes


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
        has_file_uri = self._vm.starter.qemu.release >= _HAS_FILE_URI
        try:
            await self._guest.qemu.save_to(path, has_file_uri, self._stall_seconds)
        except QemuFailed:
            if shutil.disk_usage(path).free < _FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            raise
        await self.snapshot.copy_disks(self._resources.storage)


AnyTaker = Taker | OffTaker
