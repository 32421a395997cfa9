"""What a VM is: a boot method, a list of devices, and a size.

Checkpoints and queued jobs store these structures, so fields are only ever added, with defaults.
"""

import os
import re
from collections.abc import Callable, Iterable
from itertools import repeat
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..guest.setup.network import BLANK
from ..model.errors import UsageError, os_errors_as
from ..model.request import Mount, Use
from ..model.states import VmState
from .boot.cloud_init import CloudInitBoot, UserData
from .boot.container import ContainerBoot
from .boot.disk import DiskBoot
from .boot.hostfs import HostfsBoot
from .boot.initramfs import InitramfsBoot
from .debugging import Debugging
from .devices import (
    AnyDevice,
    BlankDisk,
    Card,
    Device,
    Drive,
    NatCard,
    Share,
    ShareKind,
    SpareRoot,
    VolumeDisk,
)
from .topology import Topology

D = TypeVar("D", bound=Device)
Boot = InitramfsBoot | ContainerBoot | HostfsBoot | DiskBoot | CloudInitBoot
LayeredBoot = DiskBoot | ContainerBoot  # its root is an overlay on an image's layers
Display = Literal["", "vnc", "none"]  # empty: VNC, if it has a video card

# Known only on the VM's host. All other variables are replaced before a job is submitted.
RANK, CLUSTER_DIR = "%{vm_rank}", "%{clusterdir}"
_SHAPES = re.compile(r"--?(smp|numa|cpu|m|mem-path|M|machine|readconfig)$|.*-x86_64-cpu\b")
_PLAIN_MACHINE = re.compile(r"((pc|q35)[^,]*)?(,(?!smp|memory-backend)[^,]*)*")


class Size(Struct, frozen=True):
    """A VM's CPUs and memory. Both are 0 until it has been placed on a host."""

    cpus: int = 0
    memory: int = 0  # MiB
    emulator_cores: int = 0  # for QEMU's own threads, besides `cpus`
    bind_vcpus: bool = False  # also on cores that it shares
    is_unbound: bool = False  # also on cores of its own
    topology: Topology | None = None  # with none, QEMU chooses


class QemuChoices(Struct, frozen=True):
    """What a template says about QEMU itself. An empty value leaves the choice to the host."""

    program: str = ""
    machine: str = ""
    cpu_model: str = ""
    custom_args: tuple[str, ...] = ()

    @property
    def has_own_shape(self) -> bool:
        """Whether they may choose CPUs or memory, and so could be at odds with a topology."""
        is_plain = _PLAIN_MACHINE.fullmatch(self.machine)
        return not is_plain or any(map(_SHAPES.match, self.custom_args))

    @property
    def has_own_memory(self) -> bool:
        """Whether they give the guest NUMA nodes, with the memory for those."""
        return any(re.match(r"(type=)?node,.*\bmemdev=", word) for word in self.custom_args)


class VmSpec(Struct, frozen=True):
    """One VM, or all those of a template until their hosts have fitted it to each rank."""

    name: str  # its template's
    boot: Boot
    devices: tuple[AnyDevice, ...]
    size: Size = Size()
    qemu: QemuChoices = QemuChoices()
    source: Use | None = None  # the image's revision or the checkpoint that has its files
    warm: bool = False
    boot_timeout: float = 60
    kernel_source: Use | None = None  # an imported tiny, on which a container or hostfs boots
    debugging: Debugging = Debugging()
    insists_on_warm: bool = False  # its template says `warm: true`
    display: Display = ""

    def all(self, kind: type[D]) -> list[D]:
        """Its devices of that kind."""
        return [device for device in self.devices if isinstance(device, kind)]

    def with_each(self, kind: type[D], change: Callable[[D], D]) -> "VmSpec":
        devices = (change(it) if isinstance(it, kind) else it for it in self.devices)
        return replace(self, devices=tuple(devices))

    @property
    def mounts(self) -> list[Mount]:
        return [share.mount for share in self.all(Share) if share.mount.guest]

    @property
    def uses_virtiofs(self) -> bool:
        return any(share.kind == "virtiofs" for share in self.all(Share))

    @property
    def has_one_memory(self) -> bool:
        """Whether its memory is the one block `ram`, which can be mapped from a file."""
        return (
            not (self.size.topology and self.size.topology.nodes) and not self.qemu.has_own_memory
        )

    @property
    def memory_blocks(self) -> list[int]:
        """The MiB of each block of its memory, as far as vclust knows them."""
        nodes = self.size.topology.nodes if self.size.topology else ()
        return [node.size for node in nodes] or [self.size.memory]

    @property
    def user_data(self) -> UserData:
        return self.boot.user_data if isinstance(self.boot, CloudInitBoot) else UserData()

    @property
    def uses(self) -> set[Use]:
        """What a job must hold for it: its image or checkpoint, and entries of vclust's cache."""
        entries = (Path(path).parent for path in self.boot.cached_files if path)
        uses = {Use(str(entry.parent), entry.name) for entry in entries}
        return uses | {it for it in (self.source, self.kernel_source) if it}

    @property
    def files(self) -> list[str]:
        """All that it starts from, and only reads."""
        return [*self.boot.files, *(disk.saved for disk in self.all(BlankDisk) if disk.saved)]

    @property
    def can_be_cloned(self) -> bool:
        """Whether, laid out, it can start from a warm image: that holds no state of the host's."""
        needy: list[Device] = [*self.all(BlankDisk), *self.all(VolumeDisk)]
        needy += (it for it in self.all(Share) if it.kind == "virtiofs")
        return all(device.is_late and device.can_be_saved for device in needy)

    def with_boot(self, **changes: object) -> "VmSpec":
        return replace(self, boot=replace(self.boot, **changes))

    def with_files(self, change: Callable[[str], str]) -> "VmSpec":
        spec = self.with_each(
            BlankDisk, lambda it: replace(it, saved=it.saved and change(it.saved))
        )
        return replace(spec, boot=self.boot.with_files(change))

    def with_share_kind(self, kind: ShareKind, can_migrate: bool = False) -> "VmSpec":
        return self.with_each(Share, lambda it: replace(it, kind=kind, can_migrate=can_migrate))

    def with_volumes_of(self, rank: int) -> "VmSpec":
        kept = (it for it in self.devices if not isinstance(it, VolumeDisk) or it.owner == rank)
        return replace(self, devices=tuple(kept))

    def with_host_nodes(self, chosen: Iterable[int | None]) -> "VmSpec":
        """The spec with one of the host's NUMA nodes, or none, for each of its own."""
        if not (topology := self.size.topology):
            return self
        nodes = (replace(it, host_node=n) for it, n in zip(topology.nodes, chosen, strict=False))
        return replace(self, size=replace(self.size, topology=replace(topology, nodes=(*nodes,))))

    def with_mac_of(self, rank: int) -> "VmSpec":
        return self.with_each(Card, lambda card: replace(card, mac_rank=rank))

    def with_user_network(self, is_wanted: bool) -> "VmSpec":
        """The spec with QEMU's user network in place of passt, or the reverse, if it has NAT."""
        wanted = "user" if is_wanted else "passt"
        return self.with_each(NatCard, lambda card: replace(card, wanted=card.wanted and wanted))

    def blank(self) -> "VmSpec":
        """The spec of the VM that is booted for a warm image: it has nothing of a job's."""
        spec = replace(self, devices=tuple(it for it in self.devices if not it.is_late))
        spec = spec.with_host_nodes(repeat(None))
        if isinstance(self.boot, InitramfsBoot):
            spec = replace(spec, boot=self.boot.plain())
            spec = spec.with_each(SpareRoot, lambda disk: replace(disk, content=""))
            spec = spec.with_each(NatCard, lambda card: replace(card, wanted="", kind="unplugged"))
        return spec.with_mac_of(BLANK).with_each(
            Share, lambda share: replace(share, mount=Mount("", "", True, share.mount.tag))
        )

    def for_rank(self, rank: int, cluster_dir: str) -> "VmSpec":
        """The spec with the variables replaced that only its host knows."""

        def filled(text: str) -> str:
            return text.replace(RANK, str(rank)).replace(CLUSTER_DIR, cluster_dir)

        def filled_share(share: Share) -> Share:
            host, guest = filled(share.mount.host), filled(share.mount.guest)
            return replace(share, mount=share.mount._replace(host=host, guest=guest))

        qemu = replace(self.qemu, custom_args=tuple(map(filled, self.qemu.custom_args)))
        spec = replace(self, qemu=qemu).with_each(Share, filled_share)
        if self.user_data.file:
            user_data = replace(self.user_data, file=filled(self.user_data.file))
            spec = spec.with_boot(user_data=user_data)
        return spec.with_each(Drive, lambda drive: replace(drive, path=filled(drive.path)))


class SavedVm(Struct, frozen=True):
    """One VM of a checkpoint."""

    spec: VmSpec
    memory_file: str
    accelerator: str
    machine_id: str
    has_agent: bool
    drive_stamps: tuple[tuple[int, ...], ...] = ()
    cpu_features: tuple[str, ...] = ()
    overlay: str = ""  # what it has written to its root disk. Format 1 has that as a last layer
    state: VmState = VmState.RUNNING  # one that is off has no `memory_file`
    clock_offset: float = 0

    @property
    def files(self) -> list[str]:
        return [*self.spec.files, *filter(None, (self.memory_file, self.overlay))]

    def found_in(self, directory: Path) -> "SavedVm":
        """The VM with paths in that directory of a checkpoint, in place of its files' names."""
        spec = self.spec.with_files(lambda name: str(directory / name))
        source = Use(str(directory.parent), directory.name)
        spec = replace(spec, boot=spec.boot.for_checkpoint(), source=source, kernel_source=None)
        memory, overlay = (it and str(directory / it) for it in (self.memory_file, self.overlay))
        return replace(self, spec=spec, memory_file=memory, overlay=overlay)


def is_late(text: str) -> bool:
    """Whether the text has a variable that only a VM's host can replace."""
    return RANK in text or CLUSTER_DIR in text


def checked_mount(mount: Mount) -> Mount:
    with os_errors_as(UsageError, f"cannot mount {mount.host}"):
        host = os.path.realpath(os.path.expanduser(mount.host))
        os.scandir(host).close()
    return mount._replace(host=host)
