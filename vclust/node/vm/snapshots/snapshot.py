"""One VM's part of a snapshot. Its files have no names, so they go with the node agent."""

import mmap
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ....checkpoints.work import RankWork
from ....model.states import VmState
from ....system.debug_log import ignored
from ....system.files import copy_sparse, is_in_memory, sync
from ....system.loop import side_by_side
from ....vm.devices import VolumeDisk
from ....vm.huge_pages import prefers_quick_start
from ....vm.qemu.state_stream import split
from ....vm.spec import VmSpec
from ....vm.storage import scratch
from ...rank import Node
from ..starter import Starter
from ..storage import VmStorage, unnamed_file


class VmSnapshot:
    def __init__(self, node: Node, starter: Starter, state: VmState) -> None:
        self._node = node
        self._held = ExitStack()
        self._layers = [*starter.storage.layers]  # they never change, and last as long as the job
        self._disks: list[Path] = []
        self._volumes: dict[Path, Path] = {}  # each with its copy
        self.state = state
        self.clock_offset = starter.identity.clock_offset
        self.stream = Path()  # QEMU's, unless the VM is off
        self._memory: int | None = None  # the pages that have been taken out of it
        self.has_agent = False
        self.work = RankWork()

    @property
    def size(self) -> int:
        files = *self._disks, *self._volumes.values(), self.stream
        return sum(512 * it.stat().st_blocks for it in files if it.name)

    def new_file(self) -> Path:
        return unnamed_file(self._node, self._held)

    async def mapped_memory(self, spec: VmSpec) -> int | None:
        """A file for a new QEMU to map before it loads the stream, if it can use one."""
        place = scratch.directory(self._node.settings)
        # virtiofsd must share the memory. A file in memory would grow by each hole that is read.
        can_map = spec.has_one_memory and not spec.uses_virtiofs and not is_in_memory(place)
        if self._memory is None and can_map and prefers_quick_start(spec):
            with ignored(OSError):  # the disk is full, and the whole stream will do
                await side_by_side([partial(self._split, spec.size.memory << 20)])
        return self._memory

    async def copy_disks(self, storage: VmStorage) -> None:
        """Copy its disks. No QEMU may write to them meanwhile."""
        self._disks = [self.new_file() for _ in storage.own_files]
        self._volumes = {Path(it.path): self.new_file() for it in storage.spec.all(VolumeDisk)}
        pairs = *zip(storage.own_files, self._disks, strict=True), *self._volumes.items()
        await side_by_side([partial(copy_sparse, *pair) for pair in pairs])

    async def put_disks_back(self, storage: VmStorage) -> None:
        storage.is_torn, storage.layers = True, [*self._layers]
        own = zip(self._disks, storage.own_files, strict=True)
        copies = [partial(copy_sparse, *pair) for pair in own]
        await side_by_side(copies + [partial(_replace, *it) for it in self._volumes.items()])
        storage.is_torn = False

    def close(self) -> None:
        self._held.close()

    def _split(self, size: int) -> None:
        with ExitStack() as new, self.stream.open("r+b") as file:
            memory = os.open(unnamed_file(self._node, new), os.O_RDWR)
            new.callback(os.close, memory)
            path = unnamed_file(self._node, new)
            with path.open("wb") as rest:
                split(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), memory, size, rest)
            self._held.enter_context(new.pop_all())
            self._memory, self.stream = memory, path
            file.truncate(0)


def _replace(volume: Path, copy: Path) -> None:
    """A volume outlasts the job, so a crash must leave it whole: as it is, or as it was."""
    new = Path(f"{volume}.rewound")
    try:
        new.touch(volume.stat().st_mode & 0o777)
        copy_sparse(copy, new)
        sync(new)
        new.replace(volume)
        sync(new.parent)
    finally:
        new.unlink(missing_ok=True)
