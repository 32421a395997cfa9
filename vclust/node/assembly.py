"""All that one QEMU needs on its host: disks, taps, and the daemons for NAT and virtiofs."""

import os
import shutil
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..guest.machine import BLANK
from ..model.definition import vm_name
from ..system import spawn
from ..system.directories import make_directory
from ..system.files import remove_tree
from ..vm.command_line import ROOT_NODE, Attachments, Hardware
from ..vm.design import SavedVm, checked_mount
from ..vm.kit import Kit
from ..vm.parts import Held
from ..vm.warm import Snapshot
from .rank import Node
from .taps import open_tap

_SWITCH_MTU = 1500


class Assembly:
    """The rank BLANK is booted to be cloned. `hardware` gets this rank's values of variables."""

    def __init__(self, node: Node, kit: Kit, hardware: Hardware, rank: int) -> None:
        self._node = node
        self._rank = rank
        self._held = ExitStack()
        self._passed = self._held.enter_context(ExitStack())  # needed only until QEMU has them
        self._fds: list[int] = []
        self.kit = kit
        self.hardware = hardware._replace(design=hardware.design.for_rank(rank, str(node.job_dir)))
        self.directory = node.cluster_dir / f"{vm_name(rank)}-{os.urandom(4).hex()}"
        mtus = [network.mtu for network in node.networks] + [_SWITCH_MTU] * hardware.card_count
        self.mtus = mtus[: hardware.card_count]
        self.files: dict[str, Held] = {}  # by their paths in the design
        self.layers: list[Held] = []
        self.overlay = self.directory / "overlay"
        self.top = ROOT_NODE  # QEMU's name for that
        self._held.callback(remove_tree, self.directory)

    async def attach(
        self, snapshot: Snapshot | None = None, saved: SavedVm | None = None
    ) -> Attachments:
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
            ends = await self._with_disks(ends, snapshot, saved)
        if self.hardware.nat == "passt":
            ends = ends._replace(passt=self._start_passt())
        if self.hardware.uses_virtiofs:
            from .virtiofs import start_virtiofsd

            served = (start_virtiofsd(self.directory, it, self._start) for it in ends.shares)
            ends = ends._replace(virtiofs=[self._pass(end.detach()) for end in served])
        self.ends = ends._replace(fds=self._fds)
        return self.ends

    def hold(self, path: str, suffix: str = "") -> Held:
        held = Held(path, suffix)
        self._held.callback(held.close)
        return held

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
        self, ends: Attachments, snapshot: Snapshot | None, saved: SavedVm | None
    ) -> Attachments:
        from ..vm.disks import creation

        design = self.hardware.design
        make_directory(self.directory)
        self._attach_drives(saved)
        self.layers = [self.files[path] for path in design.layers]
        if snapshot:
            self.layers.append(self.hold(f"/proc/self/fd/{snapshot.disk}", "qcow2"))
        self._fds += [layer.fd for layer in self.layers]
        await self._node.children.run(creation(self.kit.qemu_img, self.overlay, design.disk_size))
        if design.firmware:
            variables = shutil.copyfile(design.firmware_variables, self.directory / "variables")
            ends = ends._replace(firmware_variables=str(variables))
        if design.cloud_init:
            seed = saved.seed if saved else str(self._write_seed(ends.mac_rank))
            self.files[seed] = self.hold(seed, "iso")
            ends = ends._replace(seed=seed)
        return ends._replace(layers=[it.alias for it in self.layers], overlay=str(self.overlay))

    def _attach_drives(self, saved: SavedVm | None) -> None:
        from ..vm import drives

        design, node = self.hardware.design, self._node
        checked = tuple(map(drives.checked_drive, design.drives))
        for drive in checked:
            name = vm_name(self._rank)
            self._held.enter_context(drives.attached(drive, node.job.id, node.job_dir, name))
        if saved:
            drives.check_unchanged(saved)
        self.hardware = self.hardware._replace(design=design._replace(drives=checked))

    def _write_seed(self, rank: int) -> Path:
        from ..vm.seed import write_seed
        from ..vm.user_data import read_user_data

        design = self.hardware.design
        if design.user_data_file:
            design = design._replace(user_data=read_user_data(design.user_data_file))
            self.hardware = self.hardware._replace(design=design)
        write_seed(self.directory / "seed.iso", design, rank, self.mtus)
        return self.directory / "seed.iso"

    def _start_passt(self) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            self._start([*self.kit.passt, "--fd", str(theirs.fileno())], theirs.fileno())
        return self._pass(ours.detach())

    def _start(self, argv: Sequence[str], fd: int) -> None:
        """A daemon, which also ends by itself when QEMU hangs up."""
        children, log = self._node.children, self._node.job_dir / f"logs/{vm_name(self._rank)}.log"
        with log.open("ab") as errors:
            child = spawn.start(argv, stderr=errors, fds=[fd], parent_death=spawn.KILL)
        children.watch(child)
        self._held.callback(children.send_signal, child, spawn.KILL)
