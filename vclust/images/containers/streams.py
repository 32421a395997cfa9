"""Reading an untrusted file: a part of it, unpacked, hashed, and only as far as is reasonable."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...model.errors import UsageError, os_errors_as
from ...model.measure import Meter
from ...model.units import format_bytes
from ...system.zstd import zstd

CHUNK = 1 << 20
MAX_UNPACKED = 200 << 30
_FREE, _RATIO = 1 << 30, 100  # an image may unpack to the first, plus its size times the second
_FREE_STEPS, _STEPS_A_BYTE = 5_000_000, 20  # the same for the work on its paths and headers
_MAX_HEADERS = 4 << 20  # bytes, of one member of a tar archive
_MAX_GLOBAL_HEADERS = 100
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # a frame to skip
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "xz": lzma.LZMADecompressor,
    "zstd": zstd.ZstdDecompressor,
}
FILE_TYPES = {  # of tar's members
    **dict.fromkeys(tarfile.REGULAR_TYPES, stat.S_IFREG),
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
_ATTRIBUTE = "SCHILY.xattr."
UNPACKING_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class Refused(Exception):
    """Why an image cannot be imported, as a clause about it, such as "it is cut short"."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause)
        self.hint = hint


class Damaged(Refused):
    def __init__(self, cause: object) -> None:
        super().__init__(f"it is damaged or cut short ({cause})", "Fetch or copy it again.")


class Part(NamedTuple):
    """A file, or a member of an archive."""

    path: str
    offset: int
    size: int

    @classmethod
    def whole(cls, path: str) -> "Part":
        return cls(path, 0, os.path.getsize(path))

    def open(self, meter: Meter | None = None) -> io.BufferedReader:
        with os_errors_as(UsageError, f"cannot read {self.path}"):
            return io.BufferedReader(_Window(self, meter))


class _Window(io.FileIO):
    def __init__(self, part: Part, meter: Meter | None) -> None:
        super().__init__(part.path)
        self.seek(part.offset)
        self._left = part.size
        self._meter = meter

    def readinto(self, buffer: Any) -> int:
        self._left -= (count := super().readinto(memoryview(buffer)[: self._left]) or 0)
        if self._meter:
            self._meter.add(count)
        return count


class Budget:
    """How much an image of that size may still unpack to. It stops a decompression bomb."""

    def __init__(self, packed: int, meter: Meter | None = None) -> None:
        self._packed = packed
        self._limit = min(_FREE + _RATIO * packed, MAX_UNPACKED)
        self.meter = meter or Meter()  # of the image's own bytes, as they are read
        self._spent = 0
        self._steps = _FREE_STEPS + _STEPS_A_BYTE * packed

    def work(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Refused("it looks like a bomb: its headers and links take too long for its size")

    def expect(self, count: int) -> None:
        if self._spent + count <= self._limit:
            return
        if self._limit == MAX_UNPACKED:
            raise Refused(f"it unpacks to more than the limit of {MAX_UNPACKED >> 30} GiB")
        raise Refused(
            f"it looks like a decompression bomb: its {format_bytes(self._packed)} unpack to more "
            f"than the limit of {format_bytes(self._limit)}",
            f"The limit is 1 GiB plus {_RATIO} times an image's size.",
        )

    def spend(self, count: int) -> None:
        self.expect(count)
        self._spent += count


class Unpacked:
    """A part's content, without any compression. It can only be read forwards."""

    def __init__(self, part: Part, budget: Budget, algorithm: str = "") -> None:
        self._packed = self._file = part.open(budget.meter)
        head = self._packed.peek(8)
        self.is_compressed = False
        for magic, opener in _OPENERS.items():
            if head.startswith(magic):
                self._file, self.is_compressed = opener(self._packed), True
        self.budget = budget
        self.header_room = sys.maxsize  # what tarfile may still read for one member
        self._position = 0
        self.hash = hashlib.new(algorithm) if algorithm else None
        self.last = b""  # what the last read gave

    def close(self) -> None:
        self._packed.close()

    def read(self, size: int) -> bytes:
        if not 0 <= size <= CHUNK:  # tarfile would take in a header of any size
            raise Refused(f"it has a header of {size} bytes, which is past the limit of 1 MiB")
        self.header_room -= size
        if self.header_room < 0:
            raise Refused(f"a file's headers are past the limit of {_MAX_HEADERS >> 20} MiB")
        try:
            self.last = data = self._file.read(size)
        except UNPACKING_ERRORS as error:
            raise Damaged(error) from None
        self.budget.spend(len(data))
        self._position += len(data)
        if self.hash:
            self.hash.update(data)
        return data

    def exactly(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise Damaged("it ends within a file")
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise Damaged("a header points backwards")
        self.budget.expect(position - self._position)
        self.header_room += position - self._position
        while position > self._position:
            self.exactly(min(position - self._position, CHUNK))


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def attributes_of(member: tarfile.TarInfo) -> dict[str, bytes]:
    """Its extended attributes."""
    return {
        key.removeprefix(_ATTRIBUTE): value.encode(errors="surrogateescape")
        for key, value in member.pax_headers.items()
        if key.startswith(_ATTRIBUTE)
    }


def members(stream: Unpacked, needs_end: bool) -> Iterator[tarfile.TarInfo]:
    """A tar archive's entries. tarfile alone takes a damaged header for the archive's end."""
    with _tar_errors(stream):
        source: Any = stream
        stream.header_room = _MAX_HEADERS
        archive: Any = tarfile.TarFile(fileobj=source, encoding="utf-8", errors="surrogateescape")
        while member := archive.next():
            archive.members.clear()
            if len(archive.pax_headers) > _MAX_GLOBAL_HEADERS:
                raise Refused("it has too many global headers")
            stream.budget.work((_MAX_HEADERS - stream.header_room) // 32)
            stream.header_room = sys.maxsize
            yield member
            stream.header_room = _MAX_HEADERS
    stream.header_room = sys.maxsize
    if any(stream.last) or (needs_end and not stream.last):
        raise Damaged("a header is not valid" if stream.last else "it has no end")


@contextmanager
def _tar_errors(stream: Unpacked) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        if stream.tell():  # a layer may have no bytes at all
            raise Damaged(error) from None
