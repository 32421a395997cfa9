"""Takes one VM through the steps of a snapshot."""

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ....checkpoints.work import RankWork
from ....images.blobs import Progress
from ....model.errors import UsageError
from ....model.units import format_size
from ....system.files import is_in_memory
from ....system.machine.resources import available_memory
from ....vm.devices import Drive, VolumeDisk
from ....vm.qemu.process import QemuFailed
from ...rank import Node
from ..rank import VmRank
from ..saving.whole import OffVmSaver, WholeVmSaver
from ..storage import VmStorage
from .snapshot import VmSnapshot

_FULL = 1 << 20  # free bytes


def taker_for(node: Node, rank: int, vm: VmRank, progress: Progress) -> "AnyTaker":
    for drive in vm.starter.storage.spec.all(Drive):
        if not isinstance(drive, VolumeDisk):
            raise UsageError(
                f"{vm.name} has {drive.title}, which a rewind would overwrite.",
                "A --disk, or a Compose file's volume, goes back with a snapshot.",
            )
    return OffTaker(node, rank, vm) if vm.state.is_off else Taker(node, rank, vm, progress)


def check_room(place: Path, storages: Sequence[VmStorage]) -> None:
    """Refuse a snapshot that has no room.

    A snapshot in memory must leave the VMs room to fill theirs, or one would be killed.
    """
    if not is_in_memory(place):
        return
    volumes = (Path(disk.path) for it in storages for disk in it.spec.all(VolumeDisk))
    files = *volumes, *(path for it in storages for path in it.own_files)
    needed = sum(2 * it.spec.size.memory for it in storages)
    needed += sum(512 * path.stat().st_blocks for path in files) >> 20
    if (available := available_memory(0)) < needed:
        raise UsageError(
            f"{place} is in memory, where a snapshot needs {format_size(needed)} to spare, and "
            f"{format_size(available)} are available.",
            "Set `local-dir` in config.yaml to a disk, or give the job more memory.",
        )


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
        await super().prepare()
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
        has_file_uri = self._vm.starter.qemu.has_file_uri
        try:
            await self._guest.qemu.save_to(path, has_file_uri, self._stall_seconds)
        except QemuFailed:
            if shutil.disk_usage(path).free < _FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
            raise
        await self.snapshot.copy_disks(self._resources.storage)


AnyTaker = Taker | OffTaker
