"""Reads a SquashFS 4 into a root. The host may have no tool for it, and may not mount it."""

import os
import stat
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache

from ..filesystem.ext4 import Piece
from ..filesystem.tree import Node
from .root import Root
from .streams import DECOMPRESSORS, UNPACKING_ERRORS, Damaged, Part, Refused

MAGIC = b"hsqs"
_SUPERBLOCK = struct.Struct("<12xI4xH6xH2xQQQQQQQ8x")
_METADATA = 8192  # bytes in a block of inodes, directories or tables
_NONE = 0xFFFFFFFF
_STORED = 1 << 24  # in a data block's size: it is not compressed
_METHODS = {1: "zlib", 4: "xz", 6: "zstd"}
_KINDS = (
    *(stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, stat.S_IFBLK, stat.S_IFCHR),
    *(stat.S_IFIFO, stat.S_IFSOCK),
)
_PREFIXES = (b"user.", b"trusted.", b"security.")
_MAX_ATTRIBUTES = 256


class _Cursor:
    """A place in a run of metadata blocks."""

    def __init__(self, load: Callable[[int], tuple[bytes, int]], block: int, offset: int) -> None:
        self._load = load
        self._block = block
        self._offset = offset

    def read(self, size: int) -> bytes:
        if size > 1 << 16:
            raise ValueError("a name or a value is too long")
        found = b""
        while len(found) < size:
            data, following = self._load(self._block)
            piece = data[self._offset : self._offset + size - len(found)]
            found, self._offset = found + piece, self._offset + len(piece)
            if self._offset >= len(data):
                self._block, self._offset = following, 0
        return found

    def take(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}")))


class SquashReader:
    def __init__(self, root: Root, part: Part) -> None:
        self._root = root
        self._part = part
        self._counted: set[int] = set()
        self._known_metadata = lru_cache(1024)(self._read_metadata)
        self._fragment = lru_cache(64)(self._read_fragment)

    def apply(self) -> None:
        with self._part.open() as file:
            self._fd = file.fileno()
            try:
                self._read_tree(self._read_superblock())
            except (ValueError, IndexError, struct.error) as error:
                raise Damaged(error) from None

    def _read_superblock(self) -> int:
        """Return where the root's inode is."""
        self._block_size, method, version, top, used, *tables = _SUPERBLOCK.unpack(
            self._raw(0, _SUPERBLOCK.size)
        )
        self._ids, self._attributes, self._inodes, self._directories, self._fragments = tables
        if version != 4 or not 4096 <= self._block_size <= 1 << 20 or used > self._part.size:
            raise ValueError("its SquashFS is not whole")
        if method not in _METHODS:
            raise Refused(
                "its compression is not gzip, xz or zstd",
                "Build it with one of those, as by mksquashfs -comp zstd.",
            )
        self._decompressor = DECOMPRESSORS[_METHODS[method]]
        return int(top)

    def _read_tree(self, top: int) -> None:
        root, known = self._root, dict[int, Node]()
        node, listing = self._inode(b"/", top)
        root.top.take_metadata(node)
        if node.children is None:
            raise ValueError("its root is no directory")
        waiting = [(b"", root.top, listing)]
        while waiting:
            above, parent, listing = waiting.pop()
            for name, place in self._entries(*listing):
                path = above + b"/" + name
                if name in parent.entries:
                    raise ValueError("a directory has a name twice")
                if place in known:
                    root.link(path, parent, name, known[place])
                    continue
                known[place], inner = self._inode(path, place)
                root.add(path, parent, name, known[place])
                if known[place].children is not None:
                    waiting.append((path, known[place], inner))

    def _entries(self, block: int, offset: int, size: int) -> Iterator[tuple[bytes, int]]:
        """A directory's names, each with the place of its inode."""
        cursor, left = _Cursor(self._metadata, self._directories + block, offset), size - 3
        while left > 0:
            count, inode_block = cursor.take("II4x")
            left -= 12
            for _ in range(count + 1):
                inode_offset, length = cursor.take("H4xH")
                left -= 9 + length
                yield cursor.read(length + 1), inode_block << 16 | inode_offset

    def _inode(self, path: bytes, place: int) -> tuple[Node, tuple[int, int, int]]:
        """The node, and for a directory where its entries are."""
        cursor = self._cursor(self._inodes, place)
        number, mode, uid, gid, mtime = cursor.take("HHHHI4x")
        is_extended, index = divmod(number - 1, len(_KINDS))
        kind, attributes, target, device, listing = _KINDS[index], _NONE, b"", 0, (0, 0, 0)
        if kind == stat.S_IFDIR and is_extended:
            size, block, offset, attributes = cursor.take("4xII6xHI")
            listing = block, offset, size
        elif kind == stat.S_IFDIR:
            block, size, offset = cursor.take("I4xHH4x")
            listing = block, offset, size
        elif kind == stat.S_IFREG and is_extended:
            start, size, fragment, offset, attributes = cursor.take("QQ12xIII")
        elif kind == stat.S_IFREG:
            start, fragment, offset, size = cursor.take("IIII")
        else:
            cursor.read(4)  # the number of its links
            if kind == stat.S_IFLNK:
                target = cursor.read(*cursor.take("I"))
            elif kind in (stat.S_IFBLK, stat.S_IFCHR):
                (device,) = cursor.take("I")
            attributes = cursor.take("I")[0] if is_extended else _NONE
        node = self._root.node(
            path,
            kind | mode & 0o7777,
            (self._row(self._ids, uid, "I")[0], self._row(self._ids, gid, "I")[0]),
            mtime * 10**9,
            dict(self._attributes_of(attributes)),
            target,
            (device >> 8 & 0xFFF, device & 0xFF | device >> 20 << 8),
        )
        if kind == stat.S_IFREG:
            self._root.store(path, node, size, self._pieces(cursor, start, size, fragment, offset))
        return node, listing

    def _pieces(
        self, sizes: _Cursor, place: int, size: int, fragment: int, offset: int
    ) -> Iterator[Piece]:
        tail = 0 if fragment == _NONE else size % self._block_size
        for start in range(0, size - tail, self._block_size):
            (stored,) = sizes.take("I")
            expected = min(size - start, self._block_size)
            self._root.budget.spend(expected if stored else 512)
            if stored:  # else it is a hole
                yield start, _whole(self._data(place, stored), expected)
                place += stored % _STORED
        if tail:
            self._root.budget.spend(tail)
            yield size - tail, _whole(self._fragment(fragment)[offset : offset + tail], tail)

    def _attributes_of(self, index: int) -> Iterator[tuple[bytes, bytes]]:
        if index == _NONE:
            return
        (start,) = struct.unpack("<Q", self._raw(self._attributes, 8))
        place, count = self._row(self._attributes + 16, index, "QI4x")
        if count > _MAX_ATTRIBUTES:
            raise ValueError("a file has too many extended attributes")
        cursor = self._cursor(start, place)
        for _ in range(count):
            kind, length = cursor.take("HH")
            name, value = cursor.read(length), cursor.read(*cursor.take("I"))
            if kind & 0x100:  # the value is elsewhere
                elsewhere = self._cursor(start, int.from_bytes(value, "little"))
                value = elsewhere.read(*elsewhere.take("I"))
            yield _PREFIXES[kind & 0xFF] + name, value

    def _row(self, table: int, index: int, layout: str) -> tuple[int, ...]:
        """A row of a table, which begins with the places of its metadata blocks."""
        block, offset = divmod(index * struct.calcsize(f"<{layout}"), _METADATA)
        (place,) = struct.unpack("<Q", self._raw(table + 8 * block, 8))
        return _Cursor(self._metadata, place, offset).take(layout)

    def _cursor(self, table: int, place: int) -> _Cursor:
        return _Cursor(self._metadata, table + (place >> 16), place & 0xFFFF)

    def _read_fragment(self, index: int) -> bytes:
        return self._data(*self._row(self._fragments, index, "QI4x"))

    def _metadata(self, place: int) -> tuple[bytes, int]:
        """Each use counts, as every file may name the same long run of tiny blocks."""
        self._root.budget.work(1)
        return self._known_metadata(place)

    def _read_metadata(self, place: int) -> tuple[bytes, int]:
        """A block's content, and the place of the next."""
        is_stored, size = divmod(int.from_bytes(self._raw(place, 2), "little"), 0x8000)
        data = self._raw(place + 2, size)
        if not (data := data if is_stored else self._unpack(data, _METADATA)):
            raise ValueError("a block is empty")
        return data, place + 2 + size

    def _data(self, place: int, stored: int) -> bytes:
        if stored % _STORED > self._block_size:
            raise ValueError("a block has the wrong size")
        data = self._raw(place, stored % _STORED)
        if place not in self._counted:  # equal files share their blocks
            self._counted.add(place)
            self._root.budget.meter.add(len(data))
        return data if stored & _STORED else self._unpack(data, self._block_size)

    def _unpack(self, data: bytes, limit: int) -> bytes:
        decompressor = self._decompressor()
        try:
            content: bytes = decompressor.decompress(data, limit + 1)
        except UNPACKING_ERRORS as error:
            raise Damaged(error) from None
        if not decompressor.eof:
            raise ValueError("a block does not end")
        return content

    def _raw(self, place: int, size: int) -> bytes:
        if place + size > self._part.size:
            raise ValueError("a block lies past its end")
        return _whole(os.pread(self._fd, size, self._part.offset + place), size)


def _whole(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ValueError("a block has the wrong size")
    return data
