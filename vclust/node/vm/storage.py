"""A VM's files and disks on its host. They outlast its QEMUs, as disks outlast a power cut."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...guest.setup.network import BLANK
from ...images.blobs import Held, Progress
from ...images.filesystem.qcow2 import write_empty
from ...model.definition import vm_name
from ...model.units import format_bytes
from ...protocol.envelope import Working
from ...system.files import path_for_children
from ...system.loop import side_by_side
from ...vm import devices
from ...vm.boot.cloud_init import CloudInitBoot
from ...vm.boot.disk import DiskBoot
from ...vm.boot.hostfs import HostfsBoot
from ...vm.host_check import relocated
from ...vm.spec import Boot, LayeredBoot, SavedVm, VmSpec
from ...vm.storage import scratch
from ...vm.warm import WarmImage
from ..rank import Node
from .debugging import debug_servers

_SWITCH_MTU = 1500


class VmStorage:
    """One VM's files and disks, on one exit stack. The rank BLANK is booted to be cloned."""

    def __init__(self, node: Node, spec: VmSpec, rank: int) -> None:
        self._node = node
        self._held = ExitStack()
        self._unwritten: list[Callable[[], None]] = []  # they take long, and so go side by side
        self.rank = rank
        self.spec = relocated(spec).for_rank(rank, str(node.job_dir))
        mtus = [it.mtu for it in node.networks]
        links = () if rank == BLANK else node.roster.members[rank].links
        self.links = [(it, (*mtus[it.number :], _SWITCH_MTU)[0]) for it in links]  # with the MTU
        self.files: dict[str, Held] = {}  # by their paths in the spec
        self.layers: list[Held] = []
        self.overlay = Path()
        self.firmware_variables = Path()  # its own copy
        self.blank_disks: dict[int, Path] = {}  # by their indexes
        self.data_directories: list[str] = []  # of the host's, for hostfs
        self.servers: tuple[list[str], list[int]] = [], []  # for gdb and the monitor
        self.is_torn = False  # a rewind has put only a part of it back

    async def open(
        self, origin: WarmImage | SavedVm | None = None, overlay: Path | None = None
    ) -> None:
        """Open everything. `fill` comes next. Without an `overlay`, changes end with `close`."""
        if not origin:
            self.spec = self.spec.with_mac_of(self.rank)
        await self._claim_drives(origin if isinstance(origin, SavedVm) else None)
        self._write_seed()
        self.files = {path: self.hold(path) for path in self.spec.boot.files}
        self._boot = boot = self.spec.boot
        if isinstance(boot, LayeredBoot):
            self._open_disk(boot, origin, overlay)
        elif isinstance(boot, HostfsBoot):
            self.overlay = self._unnamed_file()
            self._unwritten.append(
                partial(self._write_host_root, boot, isinstance(origin, SavedVm))
            )
        if isinstance(origin, SavedVm):
            self._boot = await self._node.boot_files.unpacked(boot)
            if origin.overlay:
                self._unwritten.append(partial(_unpack, origin.overlay, self.overlay))
        for disk in self.spec.all(devices.BlankDisk):
            path = self.blank_disks[disk.index] = self._unnamed_file()
            self._unwritten.append(partial(_write_blank_disk, disk, path))
        if self.rank != BLANK:
            self.servers = self._held.enter_context(debug_servers(self._node, self.rank, self.spec))

    async def fill(self, beside: Sequence[Callable[[], None]] = ()) -> None:
        """Write what its disks start with, and do that other work meanwhile."""
        writes, self._unwritten = [*beside, *self._unwritten], []
        await side_by_side(writes)

    @property
    def boot(self) -> Boot:
        """Its boot method, with the paths by which a new QEMU reaches its files."""
        boot = self._boot
        if isinstance(boot, DiskBoot) and boot.firmware:
            boot = replace(boot, firmware_variables=str(self.firmware_variables))
        if isinstance(boot, LayeredBoot):
            boot = replace(boot, layers=tuple(layer.alias for layer in self.layers))
        return boot

    @property
    def own_files(self) -> list[Path]:
        """The files that its QEMU writes to, and that end with the job."""
        files = self.overlay, self.firmware_variables, *self.blank_disks.values()
        return [path for path in files if path.name]

    def hold(self, path: str, suffix: str = "") -> Held:
        return self._held.enter_context(closing(Held(path, suffix)))

    def new_overlay(self, boot: LayeredBoot, path: Path | None = None) -> Path:
        write_empty(path := path or self._unnamed_file(), boot.disk_size)
        return path

    def close(self) -> None:
        self._held.close()

    def _write_host_root(self, boot: HostfsBoot, is_restored: bool) -> None:
        from . import host_root

        self.data_directories = host_root.data_directories(boot.home)
        if not is_restored:
            host_root.write_disk(self.overlay, self.data_directories)

    def _open_disk(self, boot: LayeredBoot, origin: object, overlay: Path | None) -> None:
        self.layers = [self.files[path] for path in boot.layers]
        if isinstance(origin, WarmImage) and origin.disk is not None:
            self.layers.append(self.hold(f"/proc/self/fd/{origin.disk}", "qcow2"))
        self.overlay = self.new_overlay(boot, overlay)
        if isinstance(boot, DiskBoot) and boot.firmware:
            self.firmware_variables = shutil.copyfile(boot.firmware_variables, self._unnamed_file())

    async def _claim_drives(self, saved: SavedVm | None) -> None:
        if not self.spec.all(devices.Drive):
            return
        from ...vm.storage import drives

        node, name = self._node, vm_name(self.rank)
        self.spec = self.spec.with_each(devices.Drive, drives.checked_drive)
        for drive in self.spec.all(devices.Drive):
            self._held.enter_context(drives.attached(drive, node.job.id, node.job_dir, name))
        if saved:
            self._held.callback((progress := Progress()).abandoned.set)
            check = asyncio.create_task(asyncio.to_thread(drives.check_unchanged, saved, progress))
            while not (await asyncio.wait([check], timeout=1))[0]:
                node.tell(Working(f"checking drives: {format_bytes(progress.bytes)}"))
            check.result()

    def _write_seed(self) -> None:
        """For a guest with cloud-init, unless its checkpoint has a seed."""
        boot = self.spec.boot
        if isinstance(boot, CloudInitBoot) and not boot.seed:
            from ...vm.boot.seed import write_seed
            from ...vm.boot.user_data import read_user_data

            if path := boot.user_data.file:
                boot = replace(boot, user_data=read_user_data(path, self.spec.mounts))
            write_seed(seed := self._unnamed_file(), self.spec, boot, self.links)
            self.spec = self.spec.with_boot(user_data=boot.user_data, seed=str(seed))

    def _unnamed_file(self) -> Path:
        return unnamed_file(self._node, self._held)


def unnamed_file(node: Node, held: ExitStack) -> Path:
    """A file that goes when the last process that has it open does, however that ends."""
    file = held.enter_context(tempfile.TemporaryFile(dir=scratch.directory(node.settings)))  # noqa: SIM115
    return path_for_children(file.fileno())


def _unpack(saved: str, path: Path) -> None:
    from ...checkpoints import packing

    with path.open("wb") as file:
        packing.unpack(saved, file)


def _write_blank_disk(device: devices.BlankDisk, path: Path) -> None:
    from ...images.filesystem.ext4 import Ext4Writer
    from ...images.filesystem.tree import directory

    if device.saved:
        _unpack(device.saved, path)
        return
    with path.open("wb") as file:
        Ext4Writer(file, device.disk.size << 20).finish(directory(0o1777, time.time_ns()))
