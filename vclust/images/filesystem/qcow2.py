"""Writes a qcow2 file directly. A sparse raw file is slow to convert on storage such as NFS."""

import struct
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

_BITS = 16
_CLUSTER = 1 << _BITS
_PER_TABLE = _CLUSTER // 8
_PER_COUNT_BLOCK = _CLUSTER // 2
_USED_ONCE = 1 << 63


def write_empty(path: Path, size: int) -> None:
    """Make a layer that has no data yet."""
    with path.open("wb") as file:
        Qcow2Writer(file, size).finish()


class Qcow2Writer:
    """A new disk in an empty file. What is never written takes no room, and reads as zeros."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self.size = size
        self._places: dict[int, int] = {}  # in the file, of each cluster of the disk
        self._end = _CLUSTER
        self._position = 0

    def write(self, offset: int, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            cluster, within = divmod(offset, _CLUSTER)
            if cluster not in self._places:
                self._places[cluster] = self._take(_CLUSTER)
            piece, rest = rest[: _CLUSTER - within], rest[_CLUSTER - within :]
            self._put(self._places[cluster] + within, piece)
            offset += len(piece)

    def finish(self) -> None:
        """Add the tables that map clusters, and those that count their uses."""
        top = [0] * -(-self.size // (_CLUSTER * _PER_TABLE))
        for index, clusters in groupby(sorted(self._places), lambda it: it // _PER_TABLE):
            table = [0] * _PER_TABLE
            for cluster in clusters:
                table[cluster % _PER_TABLE] = self._places[cluster] | _USED_ONCE
            top[index] = self._add_table(table) | _USED_ONCE
        top_place = self._add_table(top)
        # The blocks of counts also count themselves, and their table.
        blocks = -(-(self._end // _CLUSTER + 1) // (_PER_COUNT_BLOCK - 1))
        first = self._take(blocks * _CLUSTER)
        counts_place = self._add_table([first + number * _CLUSTER for number in range(blocks)])
        self._put(first, b"\0\1" * (self._end // _CLUSTER))
        fields = b"QFI\xfb", 3, _BITS, self.size, len(top), top_place, counts_place, 1, 4, 104
        self._put(0, struct.pack(">4sI12xIQ4xIQQI36xII", *fields))
        self._file.truncate(self._end)
        self._file.flush()

    def _add_table(self, numbers: list[int]) -> int:
        place = self._take(8 * len(numbers))
        self._put(place, struct.pack(f">{len(numbers)}Q", *numbers))
        return place

    def _take(self, size: int) -> int:
        place = self._end
        self._end += size + -size % _CLUSTER
        return place

    def _put(self, place: int, data: bytes | memoryview) -> None:
        if place != self._position:  # a seek empties the file's buffer
            self._file.seek(place)
        self._position = place + self._file.write(data)
