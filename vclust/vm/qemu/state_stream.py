"""Takes a guest's memory out of QEMU's stream of a paused VM, so that a new QEMU can map it.

The memory goes to a flat file. What is left is a stream without those pages, which QEMU loads on
top of that file. From the first thing that is not as expected here, all stays in the stream, so an
unknown format costs only time. QEMU's `migration/ram.c` writes the format.
"""

import mmap
import os
import re
import struct
from typing import BinaryIO

_PAGE = 4096
_WORD = struct.Struct("!Q")  # a page's address, with flags in the place of its low bits
_ZERO, _SIZES, _DATA, _END, _SAME_BLOCK = 0x02, 0x04, 0x08, 0x10, 0x20
_START = re.compile(rb"\x01(.{4})\x03ram\0\0\0\0\0\0\0\x04", re.DOTALL)  # with the section's id
_BLOCK = b"ram"  # the id of the memory backend
_MOST_PAGES = 1024  # that one system call writes
Stream = bytes | mmap.mmap


def split(stream: Stream, memory: int, size: int, rest: BinaryIO) -> None:
    """Write the pages to that empty file, of a memory of `size` bytes, and all else to `rest`."""
    os.ftruncate(memory, size)
    with memoryview(stream) as view:
        splitter = _Splitter(view, memory, size, rest)
        if start := _START.search(stream, 0, _PAGE):
            splitter.take_pages(start.end(), start[1])
        rest.write(view[splitter.kept_from :])


class _Splitter:
    def __init__(self, view: memoryview, memory: int, size: int, rest: BinaryIO) -> None:
        self._view, self._memory, self._size, self._rest = view, memory, size, rest
        self._next_address = 0  # a page that comes twice must not overtake its first version
        self.kept_from = 0  # all before it is in one of the two files

    def take_pages(self, at: int, section: bytes) -> None:
        view, block = self._view, b""
        borders = [b"\x7e" + section + kind + section for kind in (b"\x02", b"\x03")]
        while at + 2 * _WORD.size <= len(view):
            (word,) = _WORD.unpack_from(view, at)
            address, flags = word & -_PAGE, word % _PAGE
            if flags == _SIZES:
                at = self._after_sizes(at + _WORD.size, address)
            elif flags == _END and view[at + 8 : at + 18] in borders:
                at += 18
            elif (kind := flags & ~_SAME_BLOCK) not in (_ZERO, _DATA):
                return
            elif flags & _SAME_BLOCK and block == _BLOCK:
                if at == (at := self._take_run(at, address, kind)):
                    return
            else:
                at += _WORD.size
                if not flags & _SAME_BLOCK:
                    block, at = bytes(view[at + 1 : at + 1 + view[at]]), at + 1 + view[at]
                if block == _BLOCK:  # it stays, as the next one that stays may lack the name
                    self._next_address = max(self._next_address, address + _PAGE)
                at += _PAGE if kind == _DATA else 1

    def _after_sizes(self, at: int, total: int) -> int:
        """Where the list of blocks ends. Each one's name and size follow their sum."""
        view = self._view
        while total > 0 and at + 256 + _WORD.size <= len(view):
            at += 1 + view[at] + _WORD.size
            total -= _WORD.unpack_from(view, at - _WORD.size)[0]
        return len(view) if total else at

    def _take_run(self, start: int, address: int, kind: int) -> int:
        """Take out neighbouring pages of one kind, and return where they end in the stream."""
        if address < self._next_address:
            return start
        view, step = self._view, _WORD.size + (_PAGE if kind == _DATA else 1)
        room = min((len(view) - start) // step, (self._size - address) // _PAGE, _MOST_PAGES)
        word, at, end = address | kind | _SAME_BLOCK, start, start + step * room
        unpack = _WORD.unpack_from
        while at < end and unpack(view, at)[0] == word and (kind == _DATA or not view[at + 8]):
            word, at = word + _PAGE, at + step
        if kind == _DATA and at > start:
            pages = [view[it : it + _PAGE] for it in range(start + _WORD.size, at, step)]
            if os.pwritev(self._memory, pages, address) < _PAGE * len(pages):
                raise OSError("the disk is full")
        if start > self.kept_from:
            self._rest.write(view[self.kept_from : start])
        self.kept_from, self._next_address = at, word & -_PAGE
        return at
