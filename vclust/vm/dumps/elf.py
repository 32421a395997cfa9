"""The headers of a 64-bit ELF core file, and the physical memory that they describe."""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...model.errors import VclustError

_MAGIC = b"\x7fELF\x02\x01\x01"  # with 64 bits, little-endian
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_NOTE = struct.Struct("<III")
_CORE, _LOAD, _NOTES = 4, 1, 4
_READ_WRITE_EXECUTE = 7


class Segment(NamedTuple):
    virtual: int
    physical: int
    size: int
    offset: int  # in the file


class Core:
    """The dump that QEMU has written into a file, from `start` on."""

    def __init__(self, fd: int, start: int) -> None:
        self._fd = fd
        header = os.pread(fd, _HEADER.size, start)
        if not header.startswith(_MAGIC):
            raise VclustError("the VM is not in 64-bit mode, so its dump cannot be read.")
        _, _, self.machine, _, _, table, _, _, _, _, count, *_ = _HEADER.unpack(header)
        self.notes = b""
        self.segments: list[Segment] = []
        rows = _PROGRAM_HEADER.iter_unpack(
            os.pread(fd, count * _PROGRAM_HEADER.size, start + table)
        )
        for kind, _, offset, _, physical, size, _, _ in rows:
            if kind == _NOTES:
                self.notes = os.pread(fd, size, start + offset)
            elif kind == _LOAD:
                self.segments.append(Segment(physical, physical, size, start + offset))

    def notes_named(self, wanted: bytes) -> Iterator[bytes]:
        at = 0
        while at + _NOTE.size <= len(self.notes):
            name_size, size, _ = _NOTE.unpack_from(self.notes, at)
            name = at + _NOTE.size
            content = name + name_size + -name_size % 4
            if self.notes[name : name + name_size] == wanted + b"\0":
                yield self.notes[content : content + size]
            at = content + size + -size % 4

    def locate(self, virtual: int, physical: int, size: int) -> Iterator[Segment]:
        """The parts of a mapping that are in the file. Devices' memory is not."""
        for it in self.segments:
            start, end = max(physical, it.physical), min(physical + size, it.physical + it.size)
            if start < end:
                offset = it.offset + start - it.physical
                yield Segment(virtual + start - physical, start, end - start, offset)

    def read(self, physical: int, size: int) -> bytes:
        """Return fewer bytes, or none, where the memory ends."""
        for it in self.locate(0, physical, size):
            return os.pread(self._fd, it.size, it.offset) if it.physical == physical else b""
        return b""


def note(name: bytes, content: bytes) -> bytes:
    parts = (_NOTE.pack(len(name) + 1, len(content), 0), name + b"\0", content)
    return b"".join(part + bytes(-len(part) % 4) for part in parts)


def headers(machine: int, notes: bytes, segments: Sequence[Segment]) -> bytes:
    """The beginning of a core file with those notes and segments."""
    count, row = 1 + len(segments), _PROGRAM_HEADER
    sizes = _HEADER.size, row.size, count
    header = _HEADER.pack(_MAGIC, _CORE, machine, 1, 0, _HEADER.size, 0, 0, *sizes, 0, 0, 0)
    first = row.pack(_NOTES, 0, _HEADER.size + count * row.size, 0, 0, len(notes), len(notes), 0)
    loads = (
        row.pack(_LOAD, _READ_WRITE_EXECUTE, offset, virtual, physical, size, size, 0)
        for virtual, physical, size, offset in segments
    )
    return b"".join((header, first, *loads, notes))
