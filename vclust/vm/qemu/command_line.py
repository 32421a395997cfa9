"""QEMU's arguments for one VM.

A checkpoint loads only into the devices that it was saved from, in their order. What a guest can
see must therefore stay the same for a given Hardware.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...guest.setup.machine import BLANK, mac
from ...model.request import Mount
from ...system.resources import cpu_description
from ..spec import VmSpec
from .binary import Qemu

NAT_MAC = "52:54:00:12:34:56"
ROOT_NODE = "root"
# Shares are plugged in by fours, so that one snapshot serves any number up to that.
_SHARE_GROUP = 4
_TINY_ARGUMENTS = "console=ttyS0 quiet panic=-1 net.ifnames=0 cryptomgr.notests no_timer_check"

Options = Iterator[tuple[str, str]]


class Hardware(NamedTuple):
    """All that a guest can see of its VM. Equal hardware can share a snapshot."""

    qemu: Qemu
    design: VmSpec
    cpus: int
    memory: int
    card_count: int = 1
    nat: str = ""  # of a guest with a disk: passt, user or closed

    @property
    def uses_virtiofs(self) -> bool:
        return self.design.share_kind == "virtiofs" and bool(self.design.mounts)

    def shares(self, mounts: Sequence[Mount], empty: str = "") -> list[Mount]:
        """Each with its tag. Those of the template come first, and the spare ones last."""
        plain = [mount for mount in mounts if not mount.tag]
        if self.qemu.can_share and not self.uses_virtiofs:
            count = _SHARE_GROUP * max(1, -(-len(plain) // _SHARE_GROUP))
            plain += [Mount(empty, "", read_only=True)] * (count - len(plain))
        numbered = (mount._replace(tag=f"share{index}") for index, mount in enumerate(plain))
        return [*(mount for mount in mounts if mount.tag), *numbered]


class Sockets(NamedTuple):
    monitor: int
    console: int
    agent: int
    network: int


class Attachments(NamedTuple):
    """What one VM's devices lead to on its host. The numbers are descriptors."""

    shares: Sequence[Mount]
    mac_rank: int = BLANK
    memory_file: tuple[int, bool] | None = None  # to map as RAM, and whether writes reach it
    taps: Sequence[int] = ()  # without them, the first card is on the network socket
    layers: Sequence[str] = ()
    overlay: str = ""
    seed: str = ""
    firmware_variables: str = ""
    locked_drives: Sequence[str] = ()  # those that QEMU is to lock, by their paths
    passt: int = -1
    virtiofs: Sequence[int] = ()
    fds: Sequence[int] = ()  # all that QEMU is to inherit


def command_line(hardware: Hardware, name: str, sockets: Sockets, ends: Attachments) -> list[str]:
    options = [
        ("-name", name),
        *_machine(hardware, ends),
        ("-display", "none"),
        *_boot(hardware, ends),
        ("-chardev", f"socket,id=monitor,fd={sockets.monitor}"),
        ("-mon", "chardev=monitor,mode=control"),
        ("-chardev", f"socket,id=console,fd={sockets.console}"),
        ("-serial", "chardev:console"),
        ("-chardev", f"socket,id=agent,fd={sockets.agent}"),
        ("-device", "virtio-serial-pci,max_ports=2"),
        ("-device", "virtserialport,chardev=agent,name=vclust.agent,id=port"),
        *_cards(hardware, sockets, ends),
        *(_disks(hardware.design, ends) if hardware.design.layers else ()),
        *_shares(hardware, ends),
    ]
    if hardware.qemu.can_sandbox:
        options += [("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny")]
    fixed = [hardware.qemu.path, "-nodefaults", "-no-user-config", "-no-shutdown", "-S"]
    argv = [*fixed, *(word for option in options for word in option)]
    return _with_custom_args(argv, hardware.design.custom_args)


def _with_custom_args(argv: list[str], custom: Sequence[str]) -> list[str]:
    """QEMU heeds only the last -append, so the user's is joined to vclust's."""
    own, words = argv.index("-append") + 1 if "-append" in argv else 0, iter(custom)
    for word in words:
        if own and word in ("-append", "--append"):
            argv[own] += " " + next(words, "")
        else:
            argv.append(word)
    return argv


def block_node(
    name: str,
    path: str,
    cache: str | None,
    below: str | None = None,
    kind: str = "qcow2",
    is_locked: bool = False,
) -> dict[str, Any]:
    """With no `cache`, it is read-only."""
    modes = {"direct": cache in ("none", "directsync"), "no-flush": cache == "unsafe"}
    protocol = "host_device" if path.startswith("/dev/") and "/shm/" not in path else "file"
    locking = "on" if is_locked else "off"
    return {
        "node-name": name,
        "driver": kind,
        "read-only": not cache,
        "discard": "unmap" if cache else "ignore",
        "cache": modes,
        "file": {"driver": protocol, "filename": path, "locking": locking, "cache": modes},
    } | ({"backing": below} if kind == "qcow2" else {})


def _escaped(text: str) -> str:
    return text.replace(",", ",,")


def _json(node: dict[str, Any]) -> tuple[str, str]:
    return "-blockdev", json.dumps(node, ensure_ascii=False)


def _machine(hardware: Hardware, ends: Attachments) -> Options:
    design, emulated = hardware.design, hardware.qemu.accelerator == "tcg"
    kind, comma, properties = (design.machine_type or hardware.qemu.machine).partition(",")
    machine = f"{kind},memory-backend=ram,smm=off,usb=off,vmport=off"
    machine += ",sata=off,smbus=off" * ("q35" in kind)
    machine += ",graphics=off" * bool(design.layers)  # the BIOS then writes to the console
    machine += ",pflash0=firmware,pflash1=variables" * bool(design.firmware)
    yield "-machine", machine + comma + properties
    # The default cache of translated code is 1 GiB for each VM.
    yield "-accel", f"tcg,tb-size={128 if design.layers else 32}" if emulated else "kvm"
    yield "-cpu", design.cpu_model or ("max,la57=off" if emulated else "host")
    yield "-smp", str(hardware.cpus)
    yield "-m", f"{hardware.memory}M"
    ram = "ram"
    if ends.memory_file:
        fd, is_written = ends.memory_file
        ram = f"file,mem-path=/proc/self/fd/{fd},share={'on' if is_written else 'off'}"
    elif hardware.uses_virtiofs:
        ram = "memfd,share=on"
    yield "-object", f"memory-backend-{ram},id=ram,size={hardware.memory}M"


def _boot(hardware: Hardware, ends: Attachments) -> Options:
    design = hardware.design
    if design.firmware:
        yield _json(block_node("firmware", design.firmware, None, kind="raw"))
        yield _json(block_node("variables", ends.firmware_variables, "unsafe", kind="raw"))
    if design.kernel:
        yield "-kernel", design.kernel
    if design.initramfs:
        more = _for_emulation() if hardware.qemu.accelerator == "tcg" else ""
        yield "-initrd", design.initramfs
        yield "-append", f"{_TINY_ARGUMENTS} {more}"
    elif design.kernel:
        disk = "vda" if design.disk_model == "virtio" else "sda"
        yield "-append", f"console=ttyS0 root=/dev/{disk}1 rw"


def _for_emulation() -> str:
    """An emulated CPU does not speculate. Its TSC is the host's, which on a busy host the guest
    would take for unstable, or now and then measure as many times too slow, and stall.
    """
    # Twice the TSC's rate, which unlike `cpu MHz` stays as it is when the frequency scales.
    khz = round(500 * float(cpu_description().get("bogomips", 0)))
    return "mitigations=off tsc=reliable" + f" tsc_early_khz={khz}" * bool(khz)


def _cards(hardware: Hardware, sockets: Sockets, ends: Attachments) -> Options:
    name = hardware.design.nic_model
    model = "virtio-net-pci" if name == "virtio-net" else name

    def device(netdev: str, address: str) -> tuple[str, str]:
        return "-device", f"{model},netdev={netdev},romfile=,mac={address}"

    for card in range(hardware.card_count):
        wire = f"hubport,hubid={card}" if card else f"socket,fd={sockets.network}"
        yield "-netdev", f"{f'tap,fd={ends.taps[card]}' if ends.taps[card:] else wire},id=net{card}"
        yield device(f"net{card}", mac(ends.mac_rank, card).hex(":"))
    if hardware.nat:
        # Also when it leads nowhere: a guest that has no card to configure waits for one.
        user = f"user,ipv4=on,ipv6=off,restrict={'on' if hardware.nat == 'closed' else 'off'}"
        yield "-netdev", f"{f'socket,fd={ends.passt}' if hardware.nat == 'passt' else user},id=nat"
        yield device("nat", NAT_MAC)


def _disks(design: VmSpec, ends: Attachments) -> Options:
    below = None
    for index, layer in enumerate(ends.layers):
        yield _json(block_node(f"layer{index}", layer, None, below))
        below = f"layer{index}"
    disks = [(block_node(ROOT_NODE, ends.overlay, design.disk_cache, below), design.disk_cache)]
    for index, drive in enumerate(design.drives):
        is_locked = drive.path in ends.locked_drives
        node = block_node(f"drive{index}", drive.path, drive.cache, None, drive.format, is_locked)
        disks.append((node, drive.cache))
    if design.disk_model == "virtio-scsi":
        yield "-device", "virtio-scsi-pci"
    for index, (node, cache) in enumerate(disks):
        device = "scsi-hd" if design.disk_model == "virtio-scsi" else "virtio-blk-pci"
        if design.disk_model == "ide":
            yield "-device", f"ahci,id=ahci{index}"
            device = f"ide-hd,bus=ahci{index}.0"
        # On a full disk QEMU would pause the VM, and nobody would hear of it.
        device += f",drive={node['node-name']},serial={node['node-name']},werror=report"
        device += ",write-cache=off" * (cache in ("writethrough", "directsync"))
        if index and design.drives[index - 1].mmp == "cluster":
            device += ",share-rw=on"
        yield _json(node)
        yield "-device", device + ",bootindex=1" * (not index)
    for name, path in (("seed", ends.seed), ("runtime", design.runtime)) * design.cloud_init:
        yield _json(block_node(name, path, None, kind="raw"))
        yield "-device", f"virtio-blk-pci,drive={name},serial=vclust-{name}"
    yield "-device", "virtio-rng-pci"


def _shares(hardware: Hardware, ends: Attachments) -> Options:
    for index, mount in enumerate(ends.shares):
        if hardware.uses_virtiofs:
            yield "-chardev", f"socket,id=share{index},fd={ends.virtiofs[index]}"
            yield "-device", f"vhost-user-fs-pci,chardev=share{index},tag={mount.tag}"
        else:
            source = f"local,id=share{index},path={_escaped(mount.host)},security_model=none"
            yield "-fsdev", source + ",multidevs=remap" + ",readonly=on" * mount.read_only
            yield "-device", f"virtio-9p-pci,fsdev=share{index},mount_tag={mount.tag}"
