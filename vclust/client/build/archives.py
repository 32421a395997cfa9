"""The tar archives that ADD unpacks. Like Docker, it knows them by their content."""

import os
import posixpath
import stat
import tarfile
from contextlib import closing, suppress
from typing import IO, Any

from ...guest.building.trees import Entry, copy_data
from ...images.containers.streams import (
    FILE_TYPES,
    Budget,
    Part,
    Refused,
    Unpacked,
    attributes_of,
    members,
)
from ...model.errors import UsageError
from ...model.text import printable, quoted


def is_archive(path: str) -> bool:
    with suppress(Refused), closing(Unpacked(Part.whole(path), Budget(0))) as stream:
        return next(members(stream, needs_end=False), None) is not None
    return False


def write_archive(path: str, name: str, stream: IO[bytes]) -> None:
    """Write its members as the content of one directory."""
    stream.write(Entry("", stat.S_IFDIR | 0o755).line())
    part = Part.whole(path)
    try:
        with closing(Unpacked(part, Budget(part.size))) as unpacked:
            for member in members(unpacked, needs_end=False):
                if (entry := _entry(member)).path:
                    stream.write(entry.line())
                    _write_data(member, entry.size, unpacked, stream)
    except (Refused, ValueError, OverflowError) as error:
        raise UsageError(f"cannot unpack {quoted(name)}: {printable(str(error))}.") from None


def _inside(path: str) -> str:
    if posixpath.normpath(path).split("/")[0] == "..":
        raise Refused(f"{quoted(path)} leads out of it")
    return posixpath.normpath("/" + path).lstrip("/")


def _entry(member: tarfile.TarInfo) -> Entry:
    attributes = {name: value.hex() for name, value in attributes_of(member).items()}
    return Entry(
        _inside(member.name),
        FILE_TYPES.get(member.type, stat.S_IFREG) | member.mode & 0o7777,
        member.uid,
        member.gid,
        int(member.mtime * 10**9),
        member.size if member.isreg() else 0,
        _inside(member.linkname) if member.islnk() else member.linkname if member.issym() else "",
        os.makedev(member.devmajor, member.devminor),
        attributes,
    )


def _write_data(member: tarfile.TarInfo, size: int, unpacked: Unpacked, stream: IO[bytes]) -> None:
    """Holes are written as holes in the stream, which is a file."""
    source: Any = unpacked
    pieces: Any = member.sparse if member.sparse is not None else [(0, size)]
    unpacked.budget.expect(size)
    unpacked.seek(member.offset_data)
    start = stream.tell()
    for offset, count in (it for it in pieces if it[1]):
        if not stream.tell() - start <= offset <= offset + count <= size:
            raise Refused("a map of holes is not valid")
        stream.seek(start + offset)
        try:
            copy_data(source, count, stream.write)
        except OSError as error:
            raise (error if error.errno else Refused("it is cut short")) from None
    if stream.tell() < start + size:
        stream.seek(start + size - 1)
        stream.write(b"\0")
