"""Applies a tar archive to a root: a layer with its whiteouts, or a whole tree."""

import re
import struct
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal

from ..filesystem.ext4 import Piece
from ..filesystem.tree import Node
from .root import Root, refusal, split
from .streams import CHUNK, FILE_TYPES, Unpacked, attributes_of, members

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_MAX_SPARSE_PIECES = 100_000
_LATEST = Decimal(2**34)
_ACL_ENTRY = r"(user|group|mask|other):([^:,\n]{0,256}):([r-][w-][x-])(?::([0-9]+))?"
_ACL_TAGS = {"user": 1, "group": 4, "mask": 16, "other": 32}  # twice that for a named one


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _acls(headers: Mapping[str, str]) -> dict[bytes, bytes]:
    """The attributes for the text that `tar --acls` writes."""
    found = {}
    for kind in ("access", "default"):
        rows = set()
        for entry in re.findall(_ACL_ENTRY, headers.get(f"SCHILY.acl.{kind}", "")):
            tag, name, rights, number = entry
            who = number or name
            if re.fullmatch("[0-9]{0,9}", who):  # a name is some other host's, and gets no rights
                bits = sum(4 >> place for place, right in enumerate(rights) if right != "-")
                rows.add((_ACL_TAGS[tag] << bool(who), int(who or 2**32 - 1), bits))
        if rows:
            entries = (struct.pack("<HHI", tag, bits, who) for tag, who, bits in sorted(rows))
            found[f"system.posix_acl_{kind}".encode()] = struct.pack("<I", 2) + b"".join(entries)
    return found


class TarReader:
    def __init__(self, root: Root, stream: Unpacked, is_layer: bool) -> None:
        self._root = root
        self._stream = stream
        self._is_layer = is_layer
        self._has_lower = bool(root.top.entries)
        # The names that this layer has written, or written below, which no whiteout of it hides.
        self._written: dict[Node, set[bytes]] = defaultdict(set)

    def apply(self) -> None:
        for member in members(self._stream, needs_end=not self._is_layer):
            self._apply(member, _bytes(member.name))
        while self._stream.read(CHUNK):  # for its checksum
            pass

    def _apply(self, member: tarfile.TarInfo, path: bytes) -> None:
        root = self._root
        if not (names := split(path)):
            if not member.isdir():
                raise refusal(path, "the root must be a directory")
            root.top.take_metadata(self._node(member, path))
            return
        (parents, parent), name = root.resolve(path, names[:-1]), names[-1]
        if self._is_layer and name.startswith(_WHITEOUT):
            if parent and parent.children and self._has_lower:
                hidden = [*parent.children] if name == _OPAQUE else [name.removeprefix(_WHITEOUT)]
                self._hide(parent, hidden)
            return
        directories = root.make_directories(path, parents)
        if member.islnk():
            root.link(path, directories[-1], name, self._linked(path, _bytes(member.linkname)))
        else:
            root.add(path, directories[-1], name, self._node(member, path))
        if self._has_lower:
            for directory, child in zip(directories, (*parents, name), strict=True):
                self._written[directory].add(child)

    def _hide(self, directory: Node, names: list[bytes]) -> None:
        """Remove what lower layers have at those names, and below them."""
        waiting = [(directory, name) for name in names]
        while waiting:
            directory, name = waiting.pop()
            self._root.budget.work(1)
            if name not in self._written.get(directory, ()):
                directory.entries.pop(name, None)
            else:
                child = directory.entries[name]
                waiting += ((child, inner) for inner in child.children or ())

    def _linked(self, path: bytes, target: bytes) -> Node:
        names = split(target)
        _, directory = self._root.resolve(target, names[:-1])
        if not (names and directory and directory.children and names[-1] in directory.children):
            raise refusal(path, "that is a hard link to a file that is not there")
        return directory.children[names[-1]]

    def _node(self, member: tarfile.TarInfo, path: bytes) -> Node:
        if member.type not in FILE_TYPES:
            raise refusal(path, "that is no kind of file that vclust knows")
        headers = member.pax_headers
        try:  # a float has too few digits for nanoseconds
            seconds = Decimal(headers.get("mtime", member.mtime))
            mtime = int(min(max(seconds, -_LATEST), _LATEST) * 10**9)
        except (ArithmeticError, ValueError):
            raise refusal(path, "its time is not valid") from None
        attributes = {_bytes(name): value for name, value in attributes_of(member).items()}
        if not self._is_layer:  # container engines ignore these
            attributes = _acls(headers) | attributes
        node = self._root.node(
            path,
            FILE_TYPES[member.type] | member.mode & 0o7777,
            (member.uid, member.gid),
            mtime,
            attributes,
            _bytes(member.linkname) if member.issym() else b"",
            (member.devmajor, member.devminor) if member.ischr() or member.isblk() else (0, 0),
        )
        if member.isreg():
            self._root.store(path, node, member.size, self._pieces(member, path))
        return node

    def _pieces(self, member: tarfile.TarInfo, path: bytes) -> Iterator[Piece]:
        ranges: list[tuple[int, int]] = [(0, member.size)]
        if member.sparse is not None:
            ranges = [it for it in member.sparse if it[1]]  # type: ignore[index, misc]
        self._root.budget.expect(sum(size for _, size in ranges))
        self._stream.seek(member.offset_data)
        end = 0
        for start, size in ranges:
            if not end <= start <= start + size <= member.size or len(ranges) > _MAX_SPARSE_PIECES:
                raise refusal(path, "its map of holes is not valid")
            end = start + size
            for offset in range(start, end, CHUNK):
                yield offset, self._stream.exactly(min(end - offset, CHUNK))
