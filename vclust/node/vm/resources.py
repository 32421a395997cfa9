"""All that one QEMU needs on its host: its devices' backends, and their side processes."""

import asyncio
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, assert_never

from msgspec.structs import replace

from ...guest.setup.network import BLANK
from ...images.blobs import Held, Progress
from ...images.filesystem.qcow2 import write_empty
from ...model.definition import vm_name
from ...model.request import Mount
from ...model.units import format_bytes
from ...network.forwarder import Forwarder
from ...network.nat import passt_command
from ...network.taps import open_tap
from ...protocol.envelope import Working
from ...system import spawn
from ...system.directories import make_directory
from ...system.files import path_for_children
from ...system.loop import uninterrupted
from ...vm import devices, scratch
from ...vm.boot.cloud_init import CloudInitBoot
from ...vm.boot.disk import DiskBoot
from ...vm.boot.hostfs import HostfsBoot
from ...vm.boot.initramfs import InitramfsBoot
from ...vm.host_check import relocated
from ...vm.qemu.binary import Qemu
from ...vm.qemu.command_line import command_line, ram_in_file
from ...vm.spec import LayeredBoot, SavedVm, VmSpec, checked_mount
from ...vm.warm import WarmImage
from ..rank import Node
from .debugging import gdb_listener

if TYPE_CHECKING:
    from .shares.seccomp import Policy

_SWITCH_MTU = 1500


class VmResources:
    """One QEMU's resources, on one exit stack. The rank BLANK is booted to be cloned."""

    def __init__(self, node: Node, spec: VmSpec, rank: int, network: Forwarder | None) -> None:
        self._node = node
        self._network = network
        self._held = ExitStack()
        self._passed = self._held.enter_context(ExitStack())  # needed only until QEMU has them
        self._ram = ""
        self._gdb: list[str] = []
        self._is_incoming = False
        self.rank = rank
        self.spec = relocated(spec).for_rank(rank, str(node.job_dir))
        self.fds: list[int] = []  # all that QEMU is to inherit
        mtus = [it.mtu for it in node.networks]
        links = () if rank == BLANK else node.roster.members[rank].links
        self.links = [(it, (*mtus[it.number :], _SWITCH_MTU)[0]) for it in links]  # with the MTU
        self.files: dict[str, Held] = {}  # by their paths in the spec
        self.layers: list[Held] = []
        self.overlay = Path()
        self.top = devices.ROOT_NODE  # QEMU's name for the overlay
        self.blank_disks: dict[int, Path] = {}  # by their indexes
        # QEMU's names of temporary overlays, each with the disk that it is to be merged into.
        self.unmerged: dict[str, str] = {}
        self.data_directories: list[str] = []  # of the host's, for hostfs

    async def attach(
        self, origin: WarmImage | SavedVm | None = None, overlay: Path | None = None
    ) -> None:
        """Open everything. Without an `overlay`, the disk's changes last as long as the QEMU."""
        self._is_incoming = origin is not None
        writes: list[Callable[[], None]] = []  # they take long, and so go side by side
        if isinstance(origin, WarmImage) and self.spec.uses_virtiofs:
            copy = os.memfd_create("ram")
            self._passed.callback(os.close, copy)
            self.map_memory(copy, is_written=True)
            writes.append(partial(origin.copy_memory, copy))
        elif isinstance(origin, WarmImage):
            self.map_memory(origin.memory, is_written=False)
        elif not origin:
            self.spec = self.spec.with_mac_of(self.rank)
        await self._claim_drives(origin if isinstance(origin, SavedVm) else None)
        self._write_seed()
        self.files = {path: self.hold(path) for path in self.spec.boot.files}
        self._boot = boot = self.spec.boot  # with the paths by which QEMU reaches its files
        if isinstance(boot, LayeredBoot):
            self._boot = self._open_disk(boot, origin, overlay)
        elif isinstance(boot, HostfsBoot):
            self.overlay = self._unnamed_file()
            if not isinstance(origin, SavedVm):
                writes.append(partial(self._write_host_root, boot))
        if isinstance(origin, SavedVm):
            self._boot = await self._node.boot_files.unpacked(self._boot)
            if origin.overlay:
                writes.append(partial(_unpack, origin.overlay, self.overlay))
        for disk in self.spec.all(devices.BlankDisk):
            path = self.blank_disks[disk.index] = self._unnamed_file()
            writes.append(partial(_write_blank_disk, disk, path))
        if writes:
            await uninterrupted(_side_by_side(writes))
        if self.rank != BLANK:
            self._gdb, fds = self._held.enter_context(
                gdb_listener(self._node, self.rank, self.spec)
            )
            self.fds += fds
        self._backends = [self._open_backend(device) for device in self.spec.devices]

    def map_memory(self, fd: int, is_written: bool) -> None:
        self._ram = ram_in_file(fd, is_written)
        self.fds.append(fd)

    def command_line(self, qemu: Qemu, name: str) -> list[str]:
        spec = replace(self.spec, boot=self._boot)
        argv = command_line(qemu, spec, name, self._backends, self._ram) + self._gdb
        return [*argv, "-incoming", "defer"] if self._is_incoming else argv

    def hold(self, path: str, suffix: str = "") -> Held:
        return self._held.enter_context(closing(Held(path, suffix)))

    def new_overlay(self, boot: LayeredBoot, path: Path | None = None) -> Path:
        write_empty(path := path or self._unnamed_file(), boot.disk_size)
        return path

    def guard(self) -> AbstractContextManager[Callable[[], None] | None]:
        """The block in which to start QEMU. It gives the function to pass as `confine`."""
        shares = self.spec.all(devices.Share)
        is_writing = any(it.kind == "9p" and not it.mount.read_only for it in shares)
        return self._guard() if is_writing else nullcontext()

    def hand_over(self) -> None:
        """Close this process's copies of the descriptors that QEMU now has."""
        self._passed.close()

    def close(self) -> None:
        self._held.close()

    def _open_backend(self, device: devices.AnyDevice) -> str:
        match device:
            case devices.AgentPort():
                self.agent, fd = self._socket_pair()
                return str(fd)
            case devices.Card(network=network):
                return self._open_network(network)
            case devices.NatCard(kind="passt"):
                ours, fd = self._socket_pair()
                with ours:
                    self._start_daemon(passt_command(ours.fileno()), ours.fileno())
                return str(fd)
            case devices.RootDisk():
                return str(self.overlay)
            case devices.BlankDisk(index=index):
                return str(self.blank_disks[index])
            case devices.ModulesDisk():
                assert isinstance(self._boot, InitramfsBoot)
                return self._boot.modules
            case devices.Drive(path=path):
                return path
            case devices.CloudInitDisk(role=role):
                boot = self.spec.boot
                assert isinstance(boot, CloudInitBoot)
                return boot.seed if role == "seed" else boot.runtime
            case devices.Share(kind="virtiofs", mount=mount):
                return str(self._start_virtiofsd(checked_mount(mount)))
            case devices.Share(mount=mount):
                if mount.host:
                    return checked_mount(mount).host
                return str(make_directory(self._node.cluster_dir / "empty"))
            case devices.NatCard() | devices.Controller() | devices.Video():
                return ""
        assert_never(device)

    def _open_network(self, card: int) -> str:
        """A tap of the site's, else a switch. A card that is on no network leads nowhere."""
        if not self._network or card >= len(self.links):
            return f"hubport,hubid={card}" if card else f"socket,fd={self._socket_pair()[1]}"
        if (number := self.links[card][0].number) < len(self._node.networks):
            index = self._node.placement.index_on_host(self.rank)
            return f"tap,fd={self._pass(open_tap(self._node.networks[number].taps[index]))}"
        return f"socket,fd={self._pass(self._network.connect(self.rank, number))}"

    def _start_virtiofsd(self, mount: Mount) -> int:
        """Return QEMU's end of the connection."""
        from ...vm.virtiofsd import find_virtiofsd
        from .shares import virtiofs

        daemon = find_virtiofsd(self._node.settings, mount.read_only)
        with virtiofs.connection(self._node.cluster_dir) as (listener, end):
            self._pass(end)
            with self._guard(virtiofs.policy_for(daemon, mount)) as confine:
                argv = virtiofs.virtiofsd_command(daemon, mount, listener)
                self._start_daemon(argv, listener, confine)
        return end

    def _write_host_root(self, boot: HostfsBoot) -> None:
        from . import host_root

        self.data_directories = host_root.data_directories(boot.home)
        host_root.write_disk(self.overlay, self.data_directories)

    def _open_disk(self, boot: LayeredBoot, origin: object, overlay: Path | None) -> LayeredBoot:
        self.layers = [self.files[path] for path in boot.layers]
        if isinstance(origin, WarmImage) and origin.disk is not None:
            self.layers.append(self.hold(f"/proc/self/fd/{origin.disk}", "qcow2"))
        self.fds += [layer.fd for layer in self.layers]
        self.overlay = self.new_overlay(boot, overlay)
        if isinstance(boot, DiskBoot) and boot.firmware:
            variables = shutil.copyfile(boot.firmware_variables, self._unnamed_file())
            boot = replace(boot, firmware_variables=str(variables))
        return replace(boot, layers=tuple(layer.alias for layer in self.layers))

    async def _claim_drives(self, saved: SavedVm | None) -> None:
        if not self.spec.all(devices.Drive):
            return
        from ...vm import drives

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

    def _start_daemon(
        self, argv: Sequence[str], fd: int, confine: Callable[[], None] | None = None
    ) -> None:
        self._held.enter_context(_side_process(self._node, self.rank, argv, fd, confine))

    def _guard(self, policy: "Policy | None" = None) -> AbstractContextManager[Callable[[], None]]:
        from .shares.guard import ShareGuard
        from .shares.seccomp import Policy

        return self._held.enter_context(closing(ShareGuard(policy or Policy()))).starting()

    def _unnamed_file(self) -> Path:
        """A file that goes when the last process that has it open does, however that ends."""
        place = scratch.directory(self._node.settings)
        file = self._held.enter_context(tempfile.TemporaryFile(dir=place))  # noqa: SIM115
        return path_for_children(file.fileno())

    def _socket_pair(self) -> tuple[socket.socket, int]:
        """This process's end of a new connection, and QEMU's."""
        ours, theirs = socket.socketpair()
        return self._held.enter_context(ours), self._pass(theirs.detach())

    def _pass(self, fd: int) -> int:
        self._passed.callback(os.close, fd)
        self.fds.append(fd)
        return fd


async def _side_by_side(writes: list[Callable[[], None]]) -> None:
    """Do each in a thread. A failure is raised once all have ended."""
    for outcome in await asyncio.gather(*map(asyncio.to_thread, writes), return_exceptions=True):
        if outcome:
            raise outcome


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


@contextmanager
def _side_process(
    node: Node, rank: int, argv: Sequence[str], fd: int, confine: Callable[[], None] | None
) -> Iterator[None]:
    """A device's daemon, which also ends by itself when QEMU hangs up."""
    with (node.job_dir / f"logs/{vm_name(rank)}.log").open("ab") as errors:
        child = spawn.start(argv, stderr=errors, fds=[fd], parent_death=spawn.KILL, confine=confine)
    node.children.watch(child)
    try:
        yield
    finally:
        node.children.send_signal(child, spawn.KILL)
