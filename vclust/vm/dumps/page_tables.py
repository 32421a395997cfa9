"""Reads the kernel's half of an x86-64 address space. The tables are the guest's, so untrusted.

QEMU can do that too, with `paging`, but it spends as much memory as the guest's tables ask for.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

PAGE = 4096
# Linux has its image here, and its modules above it.
IMAGE_START, IMAGE_END, END = 0xFFFF_FFFF_8000_0000, 0xFFFF_FFFF_C000_0000, 1 << 64
_ENTRIES = struct.Struct("<512Q")
_ADDRESS = (1 << 52) - PAGE
_PRESENT, _LARGE = 1, 1 << 7
_FIVE_LEVELS = 1 << 12  # in CR4
_MAX_TABLES = 1 << 16  # enough for 128 GiB in small pages


class Mapping(NamedTuple):
    virtual: int
    physical: int
    size: int


class AddressSpace:
    def __init__(self, read: Callable[[int, int], bytes], cr3: int, cr4: int) -> None:
        """`read` takes a physical address and a size."""
        self._read = read
        self._root = cr3 & _ADDRESS
        self._top_shift = 48 if cr4 & _FIVE_LEVELS else 39
        self.kernel_start = END - (256 << self._top_shift)

    def mappings(self, start: int, end: int) -> Iterator[Mapping]:
        """Those of the pages in that range, in order, with neighbours joined."""
        start_at = frame = size = 0
        base = END - (512 << self._top_shift)
        for virtual, physical, more in self._pages(
            self._root, self._top_shift, base, range(start, end), set()
        ):
            if (virtual, physical) != (start_at + size, frame + size):
                if size:
                    yield Mapping(start_at, frame, size)
                start_at, frame, size = virtual, physical, 0
            size += more
        if size:
            yield Mapping(start_at, frame, size)

    def _pages(
        self, table: int, shift: int, base: int, wanted: range, seen: set[int]
    ) -> Iterator[tuple[int, int, int]]:
        # Linux enters a few tables at thousands of places, for KASAN and for 16-bit stacks.
        if table in seen or len(seen) >= _MAX_TABLES:
            return
        seen.add(table)
        if len(data := self._read(table, PAGE)) < PAGE:
            return
        size = 1 << shift
        for index, entry in enumerate(_ENTRIES.unpack(data)):
            virtual = base + index * size
            if not entry & _PRESENT or virtual >= wanted.stop or virtual + size <= wanted.start:
                continue
            if size == PAGE or (entry & _LARGE and shift <= 30):
                yield virtual, entry & _ADDRESS & -size, size
            else:
                yield from self._pages(entry & _ADDRESS, shift - 9, virtual, wanted, seen)
