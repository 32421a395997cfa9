"""Chooses a VM's devices, and gives each its address on the PCI bus.

A checkpoint keeps its devices with their addresses. One of format 1 kept none, and gets them from
here: they must stay those that QEMU hands out by itself, in this order.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, repeat

from msgspec.structs import replace

from ..model.request import Mount
from .boot.cloud_init import CloudInitBoot
from .devices import (
    AgentPort,
    AnyDevice,
    BlankDisk,
    Card,
    CloudInitDisk,
    Controller,
    Drive,
    HostDevice,
    NatCard,
    RootDisk,
    Share,
    SpareRoot,
    Video,
    VolumeDisk,
)
from .display import CHOOSES_VIDEO
from .qemu.binary import Qemu
from .spec import Boot, VmSpec

# Shares that are in a warm image go by fours, so that it serves any number up to that.
_SHARE_GROUP = 4
# With these, QEMU may put devices on the bus ahead of all that its command line lists.
_ADDS_DEVICES = re.compile(
    r"^--?(vga|nic|net|audio|soundhw|usb|usbdevice|M|machine|readconfig|set)$"
    r"|if=scsi|,usb\b"
)
_TAKES_SLOT = re.compile(r"--?(device|drive|virtfs)$")
_FUNCTIONS = 8  # in one slot
_LAST_SLOT = 0x1E  # q35 has its chipset in the next


def disk_devices(
    boot: Boot, nat: NatCard, root: RootDisk, drives: Iterable[Drive]
) -> Iterator[AnyDevice]:
    """The devices that only a VM with a disk has."""
    yield nat
    if root.model == "virtio-scsi":
        yield Controller("virtio-scsi-pci")
    yield root
    yield from drives
    if isinstance(boot, CloudInitBoot):
        yield from (CloudInitDisk("seed"), CloudInitDisk("runtime"))
    yield Controller("virtio-rng-pci")


def with_host_devices(spec: VmSpec, qemu: Qemu, groups: Sequence[Sequence[str]]) -> VmSpec:
    """The spec with some IOMMU groups of the host's. No warm image can have those."""
    if not groups:
        return spec
    has_ports = "q35" in (spec.qemu.machine or qemu.machine).partition(",")[0]
    parts = (tuple(it[n : n + _FUNCTIONS]) for it in groups for n in range(0, len(it), _FUNCTIONS))
    lent = (HostDevice(part, index, has_ports) for index, part in enumerate(parts))
    return replace(spec, devices=(*spec.devices, *lent), warm=False)


def can_have_late_devices(spec: VmSpec, qemu: Qemu) -> bool:
    """Whether its shares, blank disks and volumes can be left out of its warm image.

    Its agent must know to look for them, and no other device may depend on their addresses.
    """
    has_agent = isinstance(spec.boot, CloudInitBoot) or spec.all(SpareRoot)
    has_others = spec.user_data.self_mounted or any(map(_TAKES_SLOT.match, spec.qemu.custom_args))
    return bool(has_agent and not has_others and next(_free_slots(spec, qemu)))


def laid_out(spec: VmSpec, qemu: Qemu, network_count: int, is_new: bool = True) -> VmSpec:
    """The spec with a card for each network, spare shares and addresses, unless it has them."""
    if spec.devices[0].slot is not None:
        return spec
    cards = spec.all(Card)
    cards += [replace(cards[0], network=number) for number in range(len(cards), network_count)]
    special = AgentPort | Card | Share | BlankDisk | VolumeDisk | Video
    first = AgentPort(), *cards, *(it for it in spec.devices if not isinstance(it, special))
    is_late = is_new and can_have_late_devices(spec, qemu)
    wants_spares = not is_late and qemu.can_share and not spec.uses_virtiofs
    last: list[AnyDevice] = [*_with_spares(spec.all(Share), wants_spares), *spec.all(BlankDisk)]
    last += spec.all(VolumeDisk)
    slots = _free_slots(spec, qemu)
    placed: list[AnyDevice] = [
        replace(it, slot=next(slots)) if it.takes_slot else it for it in first
    ]
    if is_late and max(it.slot or 0 for it in placed) + len(last) < _LAST_SLOT:
        late = enumerate(last, _LAST_SLOT - len(last))
        video = _video(spec, qemu, len(placed))
        placed += (replace(it, slot=slot, is_late=True) for slot, it in late)
    else:
        placed += (replace(it, slot=next(slots)) for it in last)
        video = _video(spec, qemu, len(placed))
    return replace(spec, devices=(*placed, *video))


def _video(spec: VmSpec, qemu: Qemu, device_count: int) -> list[Video]:
    """Its video card, at the far end of the bus, where it moves no device of `custom-args`.

    It gives way to a card that those add, and to other devices if the bus is full.
    """
    custom = " ".join((*spec.qemu.custom_args, spec.all(Card)[0].model))
    if not qemu.has_video or CHOOSES_VIDEO.search(custom):
        return []
    taken = {int(slot, 16) for slot in re.findall(r'addr"?[=:] ?"?(?:0x)?([0-9a-fA-F]+)', custom)}
    first_free = 2 + device_count + len(re.findall("-(device|drive|nic|net) ", custom))
    free = [slot for slot in range(_LAST_SLOT, first_free - 1, -1) if slot not in taken]
    return [replace(video, slot=slot) for video, slot in zip(spec.all(Video), free, strict=False)]


def _with_spares(shares: Sequence[Share], wants_spares: bool) -> Iterator[Share]:
    """Tag and number the shares. Those of the template come first, and spare ones last."""
    plain = [it for it in shares if not it.mount.tag]
    while wants_spares and (not plain or len(plain) % _SHARE_GROUP):
        plain.append(Share(Mount("", "", read_only=True)))
    tagged = (replace(it, mount=it.mount._replace(tag=f"share{n}")) for n, it in enumerate(plain))
    for index, share in enumerate((*(it for it in shares if it.mount.tag), *tagged)):
        yield replace(share, kind=share.kind or "9p", index=index)


def _free_slots(spec: VmSpec, qemu: Qemu) -> Iterator[int]:
    """The free slots of the PCI bus. If they are unknown, QEMU fills them in the spec's order."""
    machine = spec.qemu.machine or qemu.machine
    is_card_placed = re.search(",(addr|bus)=", spec.all(Card)[0].model)
    if not is_card_placed and not any(map(_ADDS_DEVICES.search, (machine, *spec.qemu.custom_args))):
        if re.match(r"(pc-)?q35\b", machine):
            return count(1)
        if re.match(r"pc(,|$)|pc-i440fx-", machine):
            return count(2)
    return repeat(0)
