"""Writes an ext4 file system in one pass: files' data as it comes, and their tree at the end.

The disk has its superblock, the descriptors of its groups, all bitmaps, all inode tables, and then
data. Zeros stand for all that is unused, so a large disk costs no more than a small one.
"""

import os
import stat
import struct
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from .attributes import BLOCK, attribute_block
from .qcow2 import Qcow2Writer
from .tree import Extent, Node

MAX_LINKS = 65000
_GROUP = 8 * BLOCK  # the blocks of a group, and its inodes
_INODE_SIZE = 256
_TABLE = _GROUP * _INODE_SIZE // BLOCK  # the blocks of a group's inodes
_ROOT, _JOURNAL, _FIRST_FREE = 2, 8, 11  # inodes
_HAS_JOURNAL = 0x4
# Attributes, indexed directories and no backups of the superblock; file types in directories,
# extents and movable tables; sparse superblocks, large files, many subdirectories, large inodes.
_FEATURES = 0x228, 0x242, 0x6B
_USES_EXTENTS = 0x80000
_INLINE = 60  # bytes in an inode for its extents, or a link's target
_FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}
_INODE = struct.Struct("<HHIIIIIHHII4x60s4xII4xH2xHH4xH2xIIIII104x")
_ZEROS = bytes(1 << 20)

Piece = tuple[int, bytes]  # a place in a file, and what is there


class Full(Exception):
    """The file system has no more room."""


class Ext4Writer:
    """A file system of `size` bytes, as qcow2 in an empty file. It needs at least 64 MiB."""

    def __init__(self, file: BinaryIO, size: int, disk_size: int = 0) -> None:
        self._disk = Qcow2Writer(file, disk_size or size)
        self._blocks = size // BLOCK
        self._groups = -(-self._blocks // _GROUP)
        self._bitmaps = 1 + -(-32 * self._groups // BLOCK)
        self._tables = self._bitmaps + 2 * self._groups
        self._data = self._next = self._tables + _TABLE * self._groups

    def store(self, node: Node, size: int, pieces: Iterable[Piece]) -> None:
        """Write a file's data, which comes in order. What is left out, or zero, is a hole."""
        extents: list[Extent] = []
        node.size, node.extents = size, extents
        for offset, data in pieces:
            if _ZEROS.startswith(data):
                continue
            first, end = offset // BLOCK, -(-(offset + len(data)) // BLOCK)
            start, place, count = extents[-1] if extents else (first, self._next, 0)
            if first > start + count:
                start, place, count = first, self._next, 0
            self._take(end - start - count)
            self._disk.write((place - start) * BLOCK + offset, data)
            extents[len(extents) - bool(count) :] = [(start, place, end - start)]

    def finish(self, root: Node, has_journal: bool = True) -> None:
        """Write the tree. The data of files that are no longer in it is wiped."""
        numbers, links = _count(root)
        if len(numbers) + _FIRST_FREE > self._groups * _GROUP:
            raise Full
        free = list(self._gaps(numbers))
        for start, end in free:
            for offset in range(start * BLOCK, end * BLOCK, len(_ZEROS)):
                self._disk.write(offset, _ZEROS[: end * BLOCK - offset])
        for node, parent in root.directories():
            self._store_whole(node, _listing(node, parent, numbers))
        journal = self._write_journal() if has_journal else bytes(_INODE_SIZE)
        table = bytearray(_INODE_SIZE * (_FIRST_FREE - 1))
        for node in numbers:
            table += self._inode(node, links[node])
        # The root comes first in `numbers`, and has a place of its own.
        table[_slot(_ROOT)] = table[_slot(_FIRST_FREE)]
        table[_slot(_JOURNAL)] = journal
        del table[_slot(_FIRST_FREE)]
        self._disk.write(self._tables * BLOCK, table)
        directories = Counter(
            (n - 1) // _GROUP for it, n in numbers.items() if stat.S_ISDIR(it.mode)
        )
        inodes = len(table) // _INODE_SIZE
        free_blocks = self._write_groups([*free, (self._next, self._blocks)], inodes, directories)
        self._write_superblock(free_blocks, inodes, has_journal)
        self._disk.finish()

    def _take(self, count: int) -> int:
        self._next += count
        if self._next > self._blocks:
            raise Full
        return self._next - count

    def _add_block(self, data: bytes) -> int:
        self._disk.write((place := self._take(1)) * BLOCK, data)
        return place

    def _store_whole(self, node: Node, data: bytes) -> None:
        self.store(node, len(data), [(0, data)])

    def _gaps(self, nodes: Iterable[Node]) -> Iterator[tuple[int, int]]:
        """The ranges of blocks that were written, and that none of these files has."""
        end = self._data
        kept = sorted((place, count) for node in nodes for _, place, count in node.extents)
        for place, count in (*kept, (self._next, 0)):
            if place > end:
                yield end, place
            end = place + count

    def _write_journal(self) -> bytes:
        """Make an empty journal, and return its inode."""
        count = min(max(self._blocks // 128, 1024), 16384)
        extent = 0, self._take(count), count
        header = struct.pack(">IIIIIIII32xI", 0xC03B3998, 4, 0, BLOCK, count, 1, 1, 0, 1)
        self._disk.write(extent[1] * BLOCK, header)
        return self._inode(Node(stat.S_IFREG | 0o600, size=count * BLOCK, extents=[extent]), 1)

    def _inode(self, node: Node, links: int) -> bytes:
        if len(node.target) >= _INLINE:
            self._store_whole(node, node.target)
        before, flags, (major, minor) = self._next, 0, node.device
        if stat.S_ISCHR(node.mode) or stat.S_ISBLK(node.mode):
            inline = struct.pack("<4xI", minor & 0xFF | major << 8 | minor >> 8 << 20)
        elif stat.S_ISREG(node.mode) or node.extents:
            inline, flags = self._extent_tree(node.extents), _USES_EXTENTS
        else:
            inline = node.target
        attributes = self._add_block(attribute_block(node.attributes)) if node.attributes else 0
        sectors = BLOCK // 512 * (sum(count for *_, count in node.extents) + self._next - before)
        seconds, nanoseconds = divmod(node.mtime, 10**9)
        epoch, low = divmod(min(max(seconds + 2**31, 0), 2**34 - 1), 2**32)
        stamp, finer = low ^ 2**31, nanoseconds << 2 | epoch
        size = node.size or len(node.target)
        return _INODE.pack(
            *(node.mode, node.uid & 0xFFFF, size & 0xFFFFFFFF, stamp, stamp, stamp, 0),
            *(node.gid & 0xFFFF, links if links <= MAX_LINKS else 1, sectors & 0xFFFFFFFF, flags),
            *(inline, attributes, size >> 32, sectors >> 32, node.uid >> 16, node.gid >> 16),
            *(32, finer, finer, finer, stamp, finer),
        )

    def _extent_tree(self, extents: Sequence[Extent]) -> bytes:
        """The tree's root, for the inode. Its other nodes go into blocks."""
        rows = [
            struct.pack("<IH2xI", start + done, min(count - done, _GROUP), place + done)
            for start, place, count in extents
            for done in range(0, count, _GROUP)
        ]
        depth, in_inode, in_block = 0, _INLINE // 12 - 1, BLOCK // 12 - 1

        def tree_node(some: list[bytes], room: int) -> bytes:
            return struct.pack("<HHHH4x", 0xF30A, len(some), room, depth) + b"".join(some)

        while len(rows) > in_inode:
            parts = (rows[at : at + in_block] for at in range(0, len(rows), in_block))
            rows = [
                part[0][:4] + struct.pack("<I4x", self._add_block(tree_node(part, in_block)))
                for part in parts
            ]
            depth += 1
        return tree_node(rows, in_inode)

    def _write_groups(
        self, free: list[tuple[int, int]], inodes: int, directories: Counter[int]
    ) -> int:
        """Write each group's bitmaps and its descriptor. Return the number of free blocks."""
        full = (1 << _GROUP) - 1
        used = [full] * self._groups  # a bit for each block
        for start, end in free:
            for group in range(start // _GROUP, -(-end // _GROUP)):
                low, high = max(start - group * _GROUP, 0), min(end - group * _GROUP, _GROUP)
                used[group] ^= (1 << high) - (1 << low)
        descriptors, total = bytearray(), 0
        for group, blocks in enumerate(used):
            taken = min(max(inodes - group * _GROUP, 0), _GROUP)
            places = self._bitmaps + group, self._bitmaps + self._groups + group
            for place, bits in zip(places, (blocks, (1 << taken) - 1), strict=True):
                if bits:
                    self._disk.write(place * BLOCK, bits.to_bytes(BLOCK, "little"))
            counts = _GROUP - blocks.bit_count(), _GROUP - taken, directories[group]
            descriptors += struct.pack(
                "<IIIHHH14x", *places, self._tables + group * _TABLE, *counts
            )
            total += counts[0]
        self._disk.write(BLOCK, descriptors)
        return total

    def _write_superblock(self, free_blocks: int, inodes: int, has_journal: bool) -> None:
        block, total = bytearray(1024), self._groups * _GROUP
        compatible = _FEATURES[0] | (_HAS_JOURNAL if has_journal else 0)
        for offset, layout, *values in (
            (0x00, "6I", total, self._blocks, 0, free_blocks, total - inodes, 0),
            (0x18, "5I", 2, 2, _GROUP, _GROUP, _GROUP),  # blocks of 1024 << 2 bytes
            (0x36, "hHHH2xI", -1, 0xEF53, 1, 2, int(time.time())),  # clean; read-only on errors
            (0x4C, "I4xIH2x3I", 1, _FIRST_FREE, _INODE_SIZE, compatible, *_FEATURES[1:]),
            (0x68, "16s", os.urandom(16)),
            (0xE0, "I", _JOURNAL if has_journal else 0),
            (0xEC, "16sB3xI", os.urandom(16), 1, 0xC),  # directories' hash; attributes and ACLs
            (0x15C, "HHI", 32, 32, 1),
            (0x174, "B", 4),  # groups go by sixteens
        ):
            struct.pack_into(f"<{layout}", block, offset, *values)
        self._disk.write(1024, block)


def _slot(number: int) -> slice:
    return slice((number - 1) * _INODE_SIZE, number * _INODE_SIZE)


def _count(root: Node) -> tuple[dict[Node, int], Counter[Node]]:
    """The number of each node's inode, and of its links."""
    numbers, links = {root: _ROOT}, Counter[Node]()
    for node, parent in root.directories():
        links.update((node, parent, *node.entries.values()))
        for child in node.entries.values():
            numbers.setdefault(child, _FIRST_FREE - 1 + len(numbers))
    return numbers, links


def _listing(node: Node, parent: Node, numbers: dict[Node, int]) -> bytes:
    """A directory's blocks. The last entry of each reaches to its end."""
    data, last = bytearray(), 0

    def fill_block() -> None:
        data.extend(bytes(-len(data) % BLOCK))
        struct.pack_into("<H", data, last + 4, len(data) - last)

    for name, child in ((b".", node), (b"..", parent), *node.entries.items()):
        size = 8 + len(name) + -len(name) % 4
        if len(data) % BLOCK + size > BLOCK:
            fill_block()
        last, kind = len(data), _FILE_TYPES[stat.S_IFMT(child.mode)]
        data += struct.pack(f"<IHBB{size - 8}s", numbers[child], size, len(name), kind, name)
    fill_block()
    return bytes(data)
