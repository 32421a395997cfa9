"""All that one QEMU needs on its host: disks, taps, and the daemons for NAT and virtiofs."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path

from ...guest.setup.machine import BLANK
from ...images.blobs import Held, Progress
from ...images.repository import relocated
from ...model.definition import vm_name
from ...model.units import format_bytes
from ...network.taps import open_tap
from ...protocol.envelope import Working
from ...system import spawn
from ...system.directories import make_directory
from ...vm.host_tools import HostTools
from ...vm.qemu.command_line import ROOT_NODE, Attachments, Hardware
from ...vm.spec import SavedVm, checked_mount
from ...vm.warm import WarmImage
from ..rank import Node

_SWITCH_MTU = 1500


class VmResources:
    """The rank BLANK is booted to be cloned. `hardware` gets this rank's values of variables."""

    def __init__(self, node: Node, kit: HostTools, hardware: Hardware, rank: int) -> None:
        self._node = node
        self._rank = rank
        self._held = ExitStack()
        self._passed = self._held.enter_context(ExitStack())  # needed only until QEMU has them
        self._fds: list[int] = []
        design = relocated(hardware.design).for_rank(rank, str(node.job_dir))
        self.kit = kit
        self.hardware = hardware._replace(design=design)
        mtus = [network.mtu for network in node.networks] + [_SWITCH_MTU] * hardware.card_count
        self.mtus = mtus[: hardware.card_count]
        self.files: dict[str, Held] = {}  # by their paths in the design
        self.layers: list[Held] = []
        self.overlay = Path()
        self.top = ROOT_NODE  # QEMU's name for that

    async def attach(
        self,
        snapshot: WarmImage | None = None,
        saved: SavedVm | None = None,
        overlay: Path | None = None,
    ) -> Attachments:
        """Without an `overlay`, what the guest writes lasts as long as this process."""
        design, is_blank = self.hardware.design, self._rank == BLANK
        empty = str(make_directory(self._node.cluster_dir / "empty"))
        mounts = [
            mount._replace(host=empty, read_only=True) if is_blank else checked_mount(mount)
            for mount in design.mounts
        ]
        mac_rank = saved.mac_rank if saved else BLANK if snapshot else self._rank
        ends = Attachments(self.hardware.shares(mounts, empty), mac_rank, taps=self._taps())
        self.files = {path: self.hold(path) for path in design.files}
        if snapshot:
            self._fds.append(snapshot.memory)
            ends = ends._replace(memory_file=(snapshot.memory, False))
        if design.layers:
            ends = await self._with_disks(ends, snapshot, saved, overlay)
        if self.hardware.nat == "passt":
            ends = ends._replace(passt=self._start_passt())
        if self.hardware.uses_virtiofs:
            from .virtiofs import start_virtiofsd

            served = (
                start_virtiofsd(self._node.cluster_dir, it, self._serve) for it in ends.shares
            )
            ends = ends._replace(virtiofs=[self._pass(end.detach()) for end in served])
        self.ends = ends._replace(fds=self._fds)
        return self.ends

    def hold(self, path: str, suffix: str = "") -> Held:
        held = Held(path, suffix)
        self._held.callback(held.close)
        return held

    async def new_overlay(self, path: Path | None = None) -> Path:
        from ...images.disks import creation

        path, size = path or self._unnamed_file(), self.hardware.design.disk_size
        await self._node.children.run(creation(self.kit.qemu_img, path, size))
        return path

    def guard(self) -> AbstractContextManager[Callable[[], None] | None]:
        """Start QEMU within it, and pass it on as `confine`."""
        is_writing = any(not share.read_only for share in self.ends.shares)
        return self._guard() if is_writing and not self.hardware.uses_virtiofs else nullcontext()

    def _guard(self) -> AbstractContextManager[Callable[[], None]]:
        from .set_id_guard import SetIdGuard

        return self._held.enter_context(closing(SetIdGuard())).starting()

    def _unnamed_file(self) -> Path:
        """It goes when the last process that has it open does, however that ends."""
        file = self._held.enter_context(tempfile.TemporaryFile(dir=self._node.cluster_dir))  # noqa: SIM115
        return Path("/proc", os.readlink("/proc/self"), "fd", str(file.fileno()))

    def hand_over(self) -> None:
        self._passed.close()

    def close(self) -> None:
        self._held.close()

    def _pass(self, fd: int) -> int:
        self._passed.callback(os.close, fd)
        self._fds.append(fd)
        return fd

    def _taps(self) -> list[int]:
        if self._rank == BLANK:
            return []
        index = self._node.placement.index_on_host(self._rank)
        networks = self._node.networks[: self.hardware.card_count]
        return [self._pass(open_tap(network.taps[index])) for network in networks]

    async def _with_disks(
        self,
        ends: Attachments,
        snapshot: WarmImage | None,
        saved: SavedVm | None,
        overlay: Path | None,
    ) -> Attachments:
        design = self.hardware.design
        ends = ends._replace(locked_drives=await self._attach_drives(saved))
        self.layers = [self.files[path] for path in design.layers]
        if snapshot:
            self.layers.append(self.hold(f"/proc/self/fd/{snapshot.disk}", "qcow2"))
        self._fds += [layer.fd for layer in self.layers]
        self.overlay = await self.new_overlay(overlay)
        if design.firmware:
            variables = shutil.copyfile(design.firmware_variables, self._unnamed_file())
            ends = ends._replace(firmware_variables=str(variables))
        if design.cloud_init:
            seed = saved.seed if saved else str(self._write_seed(ends.mac_rank))
            self.files[seed] = self.hold(seed, "iso")
            ends = ends._replace(seed=seed)
        return ends._replace(layers=[it.alias for it in self.layers], overlay=str(self.overlay))

    async def _attach_drives(self, saved: SavedVm | None) -> list[str]:
        """Return those that QEMU is to lock."""
        from ...vm import drives

        design, node = self.hardware.design, self._node
        checked = tuple(map(drives.checked_drive, design.drives))
        for drive in checked:
            name = vm_name(self._rank)
            self._held.enter_context(drives.attached(drive, node.job.id, node.job_dir, name))
        if saved and checked:
            self._held.callback((progress := Progress()).abandoned.set)
            check = asyncio.create_task(asyncio.to_thread(drives.check_unchanged, saved, progress))
            while not (await asyncio.wait([check], timeout=1))[0]:
                node.tell(Working(f"checking drives: {format_bytes(progress.bytes)}"))
            check.result()
        self.hardware = self.hardware._replace(design=design._replace(drives=checked))
        return [drive.path for drive in checked if drives.is_lockable(drive)]

    def _write_seed(self, rank: int) -> Path:
        from ...vm.boot.seed import write_seed
        from ...vm.boot.user_data import with_own_user_data

        design = self.hardware.design
        if design.user_data_file:
            design = with_own_user_data(design)
            self.hardware = self.hardware._replace(design=design)
        write_seed(path := self._unnamed_file(), design, rank, self.mtus)
        return path

    def _start_passt(self) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            self._start([*self.kit.passt, "--fd", str(theirs.fileno())], theirs.fileno())
        return self._pass(ours.detach())

    def _serve(self, argv: Sequence[str], fd: int) -> None:
        with self._guard() as confine:
            self._start(argv, fd, confine)

    def _start(
        self, argv: Sequence[str], fd: int, confine: Callable[[], None] | None = None
    ) -> None:
        """A daemon, which also ends by itself when QEMU hangs up."""
        children, log = self._node.children, self._node.job_dir / f"logs/{vm_name(self._rank)}.log"
        with log.open("ab") as errors:
            child = spawn.start(
                argv, stderr=errors, fds=[fd], parent_death=spawn.KILL, confine=confine
            )
        children.watch(child)
        self._held.callback(children.send_signal, child, spawn.KILL)
