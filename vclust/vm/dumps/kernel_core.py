"""Adds what QEMU's dump lacks: virtual addresses for gdb, and the kernel's VMCOREINFO for crash.

QEMU would take the second from a vmcoreinfo device, which stored checkpoints do not have.
"""

import os
import re
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from . import elf
from .page_tables import END, IMAGE_END, IMAGE_START, PAGE, AddressSpace, Mapping

HEADER_ROOM = 2 << 20  # before QEMU's dump, for the headers that replace its own
MAX_SEGMENTS = 30_000  # these fit there, with the notes of 255 CPUs
_USUAL_TEXT = IMAGE_START + (16 << 20)
_CR3_AND_CR4 = struct.Struct("<416xQQ")  # in QEMU's note about a CPU
_INFO = b"VMCOREINFO"
_INFO_NOTE = re.compile(rb"VMCOREINFO\0\0(OSRELEASE=[\n -~]{1,4096})")
_CHUNK = 4 << 20


class Findings(NamedTuple):
    has_kernel: bool  # a 64-bit Linux, whose virtual addresses the file now has
    kaslr_offset: int = 0
    lacks_addresses: bool = False  # some, as there are too many


def complete(fd: int) -> Findings:
    """Write the headers of a file that has QEMU's dump at HEADER_ROOM."""
    core = elf.Core(fd, HEADER_ROOM)
    notes, segments, findings = core.notes, [*core.segments], Findings(has_kernel=False)
    space = max(_address_spaces(core), key=_image_size, default=None)
    if space and (image := list(space.mappings(IMAGE_START, IMAGE_END))):
        # The image and the modules come first, in case there is no room for all.
        mappings = chain(
            space.mappings(IMAGE_START, END), space.mappings(space.kernel_start, IMAGE_START)
        )
        located = (part for it in islice(mappings, 4 * MAX_SEGMENTS) for part in core.locate(*it))
        segments += islice(located, MAX_SEGMENTS - len(segments))
        info = next((it for it in _infos(core) if _describes(it, image)), b"")
        if info and not any(core.notes_named(_INFO)):
            notes += elf.note(_INFO, info)
        stated = re.search(rb"^KERNELOFFSET=([0-9a-f]{1,16})$", info, re.MULTILINE)
        offset = int(stated[1], 16) if stated else max(0, image[0].virtual - _USUAL_TEXT)
        findings = Findings(True, offset, len(segments) == MAX_SEGMENTS)
    with open(fd, "wb", closefd=False) as file:
        file.seek(0)
        file.write(elf.headers(core.machine, notes, segments))
    os.fsync(fd)
    return findings


def _address_spaces(core: elf.Core) -> Iterator[AddressSpace]:
    """Those that may be the kernel's. With PTI, its table is the page before a process's own."""
    for state in core.notes_named(b"QEMU"):
        cr3, cr4 = _CR3_AND_CR4.unpack_from(state)
        for root in (cr3, cr3 & ~PAGE):
            yield AddressSpace(core.read, root, cr4)


def _image_size(space: AddressSpace) -> int:
    return sum(it.size for it in space.mappings(IMAGE_START, IMAGE_END))


def _infos(core: elf.Core) -> Iterator[bytes]:
    """The text of each VMCOREINFO note in the memory. An earlier boot may have left one."""
    for segment in core.segments:
        for start in range(segment.physical, segment.physical + segment.size, _CHUNK):
            for found in _INFO_NOTE.finditer(core.read(start, _CHUNK + PAGE)):
                yield found[1]


def _describes(info: bytes, image: list[Mapping]) -> bool:
    """Whether the kernel of that VMCOREINFO is the one that is mapped."""
    symbol = re.search(rb"^SYMBOL\(_stext\)=([0-9a-f]{16})$", info, re.MULTILINE)
    base = re.search(rb"^NUMBER\(phys_base\)=(-?[0-9]{1,20})$", info, re.MULTILINE)
    if not symbol or not base:
        return False
    text = int(symbol[1], 16)
    return any(
        0 <= text - it.virtual < it.size and it.physical - it.virtual == int(base[1]) - IMAGE_START
        for it in image
    )
