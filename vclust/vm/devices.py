"""The devices of a VM. Checkpoints store them, by their tags and the names of their fields.

A device's `backend` is what it leads to on the host: a path, or a descriptor. The node agent opens
that, and starts the side process behind it if there is one.
"""

from typing import Literal

from msgspec import Struct

from ..guest.setup.network import BLANK, mac
from ..model.container import ROOT_SIZE
from ..model.request import Disk, Mount
from .qemu.options import TOP_LAYER, Option, Options, block_node, blockdev

NAT_MAC = "52:54:00:12:34:56"
ROOT_NODE = "root"
NatKind = Literal["", "passt", "user", "closed", "unplugged"]
ShareKind = Literal["", "9p", "virtiofs"]  # empty: the best that the host and the guest have


class Device(Struct, frozen=True, kw_only=True):
    """A device, with its place in the VM and its arguments for QEMU."""

    slot: int | None = None  # on the PCI bus, once `layout` has chosen it; 0 leaves it to QEMU
    is_late: bool = False  # the warm image lacks it, and a clone finds it by scanning the bus

    @property
    def takes_slot(self) -> bool:
        return True

    @property
    def can_be_saved(self) -> bool:
        return True

    def arguments(self, backend: str) -> Options:
        raise NotImplementedError

    def _on_pci(self, device: str) -> Option:
        return "-device", f"{device},addr={self.slot:#x}" if self.slot else device


class AgentPort(Device, frozen=True, tag="agent-port"):
    """The serial port on which the guest agent listens."""

    def arguments(self, backend: str) -> Options:
        yield "-chardev", f"socket,id=agent,fd={backend}"
        yield self._on_pci("virtio-serial-pci,max_ports=2")
        yield "-device", "virtserialport,chardev=agent,name=vclust.agent,id=port"


class _Nic(Device, frozen=True):
    model: str

    def _nic(self, name: str, netdev: str, address: str, more: str = "") -> Options:
        model = "virtio-net-pci" if self.model == "virtio-net" else self.model
        yield "-netdev", f"{netdev},id={name}"
        yield self._on_pci(f"{model},netdev={name},romfile=,mac={address}{more}")


class Card(_Nic, frozen=True, tag="card"):
    """A network card on one of the cluster's private networks."""

    network: int = 0  # its place among the VM's cards. The roster says which network that is
    mac_rank: int = BLANK  # a clone starts with its warm image's address, and then changes it
    # A guest can tell these, so they show in the arguments, of which a warm image's key is made.
    has_offloads: bool = False  # then its backend must be a tap
    uses_vhost: bool = False
    without: tuple[str, ...] = ()  # features that it is not offered

    def arguments(self, backend: str) -> Options:
        netdev = f"{backend},vhost=on" if self.uses_vhost else backend
        features = [",csum=on"] if self.has_offloads else []
        features += (f",{name}=off" for name in self.without)
        address = mac(self.mac_rank, self.network).hex(":")
        return self._nic(f"net{self.network}", netdev, address, "".join(features))


class NatCard(_Nic, frozen=True, tag="nat-card"):
    """The network card that leads out of the cluster, with passt as its side process.

    It is there even if it is closed: a guest that has no card to configure waits for one. A closed
    card still gets its address from QEMU's user network. In a QEMU without that, it is unplugged.
    """

    wanted: Literal["", "passt", "user"] = ""  # QEMU's user network shows the host's loopback
    kind: NatKind = ""  # what it got on the host that last ran it

    @property
    def is_open(self) -> bool:
        return self.kind in ("passt", "user")

    def arguments(self, backend: str) -> Options:
        user = f"user,ipv4=on,ipv6=off,restrict={'off' if self.kind == 'user' else 'on'}"
        others = {"passt": f"socket,fd={backend}", "unplugged": "hubport,hubid=0"}
        return self._nic("nat", others.get(self.kind, user), NAT_MAC)


class Controller(Device, frozen=True, tag="controller"):
    """A PCI device that needs nothing of the host."""

    driver: str

    def arguments(self, backend: str) -> Options:
        yield self._on_pci(self.driver)


class Video(Device, frozen=True, tag="video"):
    """A screen that nobody sees. A boot loader that wants graphics may not start without one."""

    def arguments(self, backend: str) -> Options:
        yield self._on_pci("VGA,vgamem_mb=4")


class HostDevice(Device, frozen=True, tag="host-device"):
    """An IOMMU group of the host's PCI devices, which a site has lent. Each is one function."""

    addresses: tuple[str, ...]  # on the host; at most 8
    index: int
    has_port: bool  # drivers of PCI Express devices expect to find them behind one

    @property
    def can_be_saved(self) -> bool:
        return False

    def arguments(self, backend: str) -> Options:
        place = f"addr={self.slot:#x}" if self.slot else ""
        if self.has_port:
            port = f"lent{self.index}"
            yield self._on_pci(f"pcie-root-port,id={port},chassis={200 + self.index},hotplug=off")
            place = f"bus={port},addr=0"
        for function, address in enumerate(self.addresses):
            where = f",{place}.{function},multifunction=on" if place else ""
            yield "-device", f"vfio-pci,host={address}{where}"


class _Disk(Device, frozen=True):
    model: str  # virtio, virtio-scsi or ide
    cache: str

    @property
    def takes_slot(self) -> bool:
        return self.model != "virtio-scsi"

    def _disk(self, name: str, number: int, more: str) -> Options:
        # On a full disk QEMU would pause the VM, and nobody would hear of it.
        properties = f"drive={name},serial={name},werror=report{more}"
        if self.cache in ("writethrough", "directsync"):
            properties += ",write-cache=off"
        if self.model == "virtio-scsi":
            yield "-device", f"scsi-hd,scsi-id={number},lun=0,{properties}"
        elif self.model == "ide":
            yield self._on_pci(f"ahci,id=ahci{number}")
            yield "-device", f"ide-hd,bus=ahci{number}.0,{properties}"
        else:
            yield self._on_pci(f"virtio-blk-pci,{properties}")


class RootDisk(_Disk, frozen=True, tag="root-disk"):
    """The disk that a VM boots from: an overlay on its image's layers."""

    def arguments(self, backend: str) -> Options:
        yield blockdev(block_node(ROOT_NODE, backend, self.cache, TOP_LAYER))
        yield from self._disk(ROOT_NODE, 0, ",bootindex=1")


class SpareRoot(RootDisk, frozen=True, tag="spare-root"):
    """The disk that tiny's agent can make the root. In tiny itself, nothing is behind it."""

    content: Literal["", "layers", "scratch"] = ""

    def arguments(self, backend: str) -> Options:
        if self.content:
            below = TOP_LAYER if self.content == "layers" else None
            yield blockdev(block_node(ROOT_NODE, backend, self.cache, below))
        else:
            nothing = {"driver": "null-co", "size": ROOT_SIZE, "read-zeroes": True}
            yield blockdev({"node-name": ROOT_NODE, **nothing})
        yield from self._disk(ROOT_NODE, 0, "")


class ModulesDisk(Device, frozen=True, tag="modules-disk"):
    """A read-only disk with the modules of tiny's kernel."""

    def arguments(self, backend: str) -> Options:
        yield blockdev(block_node("modules", backend, None))
        yield self._on_pci("virtio-blk-pci,drive=modules,serial=vclust-modules")


class BlankDisk(_Disk, frozen=True, tag="blank-disk"):
    """A disk that starts with an empty file system, and lasts as long as the job."""

    index: int
    disk: Disk
    saved: str = ""  # the file with its content, in a checkpoint

    @property
    def name(self) -> str:
        return f"blank{self.index}"

    def arguments(self, backend: str) -> Options:
        yield blockdev(block_node(self.name, backend, self.cache))
        yield from self._disk(self.name, 0, "")


class Drive(_Disk, frozen=True, tag="drive"):
    """A persistent drive: a file or a block device of the host's, which the VM writes to."""

    index: int
    path: str
    mmp: str  # yes, cluster or no
    format: str  # empty: raw, by default
    is_locked: bool = False  # by QEMU, if its host finds that it can

    @property
    def title(self) -> str:
        return f"the persistent drive {self.path}"

    def arguments(self, backend: str) -> Options:
        name, sharing = f"drive{self.index}", ",share-rw=on" if self.mmp == "cluster" else ""
        yield blockdev(block_node(name, backend, self.cache, None, self.format, self.is_locked))
        yield from self._disk(name, self.index + 1, sharing)


class VolumeDisk(Drive, frozen=True, tag="volume"):
    """The disk of a named volume. Of the VMs of its template, only one has it."""

    volume: str = ""
    owner: int = 0  # a rank

    @property
    def title(self) -> str:
        return f"the volume {self.volume} ({self.path})"


class CloudInitDisk(Device, frozen=True, tag="cloud-init-disk"):
    """A read-only disk with cloud-init's seed, or with the guest agent's runtime."""

    role: Literal["seed", "runtime"]

    def arguments(self, backend: str) -> Options:
        yield blockdev(block_node(self.role, backend, None, kind="raw"))
        yield self._on_pci(f"virtio-blk-pci,drive={self.role},serial=vclust-{self.role}")


class Share(Device, frozen=True, tag="share"):
    """A directory of the host's, through QEMU's 9p, or with virtiofsd as its side process."""

    mount: Mount  # a spare share has no paths, and the root of hostfs none in the guest
    kind: ShareKind = ""
    index: int = 0
    can_migrate: bool = False  # through virtiofs, with its host's QEMU and virtiofsd

    @property
    def can_be_saved(self) -> bool:
        return self.kind != "virtiofs" or self.can_migrate

    def arguments(self, backend: str) -> Options:
        name, tag = f"share{self.index}", self.mount.tag
        if self.kind == "virtiofs":
            yield "-chardev", f"socket,id={name},fd={backend}"
            yield self._on_pci(f"vhost-user-fs-pci,chardev={name},tag={tag}")
        else:
            source = f"local,id={name},path={backend.replace(',', ',,')},security_model=none"
            access = ",readonly=on" if self.mount.read_only else ""
            yield "-fsdev", f"{source},multidevs=remap{access}"
            yield self._on_pci(f"virtio-9p-pci,fsdev={name},mount_tag={tag}")


AnyDevice = (AgentPort | Card | NatCard | Controller | Video | Share | HostDevice) | (
    RootDisk | SpareRoot | Drive | VolumeDisk | BlankDisk | CloudInitDisk | ModulesDisk
)
