"""`run -b`: each distinct stdout once, under the VMs that gave it, as `clush -b` shows it."""

import hashlib
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from ...guest.wire import Kind, Payload
from ...jobs.vm_sets import fold
from ...model.errors import VclustError, os_errors_as
from .streams import Labelled

_RULE = b"-" * 15 + b"\n"
_PIECE = struct.Struct("QI")  # where the rank's next piece is, and this one's size
_NEXT = struct.Struct("Q")


class Folded(Labelled):
    """Output for `run -b`. It waits in one unnamed file, as a linked list for each rank."""

    def __init__(self) -> None:
        super().__init__()
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
        self._hashes: dict[int, hashlib.blake2b] = defaultdict(hashlib.blake2b)
        self._first: dict[int, int] = {}
        self._last: dict[int, int] = {}
        self._end = 0

    def feed(self, rank: int, kind: Kind, data: Payload) -> None:
        if kind is Kind.STDERR:
            super().feed(rank, kind, data)
            return
        self._hashes[rank].update(data)
        self._first.setdefault(rank, self._end)
        with os_errors_as(VclustError, "cannot hold output for -b", "Set TMPDIR."):
            if rank in self._last:
                self._spool.seek(self._last[rank])
                self._spool.write(_NEXT.pack(self._end))
            self._last[rank] = self._spool.seek(self._end)
            self._end += self._spool.write(_PIECE.pack(0, len(data)) + data)
            self._spool.flush()

    def finish(self) -> None:
        super().finish()
        groups: dict[bytes, list[int]] = defaultdict(list)
        for rank in sorted(self._hashes):
            groups[self._hashes[rank].digest()].append(rank)
        for ranks in groups.values():
            count = f" ({len(ranks)})" if len(ranks) > 1 else ""
            self._write(Kind.STDOUT, _RULE + f"{fold(ranks)}{count}\n".encode() + _RULE)
            piece = b""
            for piece in self._replay(ranks[0]):
                self._write(Kind.STDOUT, piece)
            self._write(Kind.STDOUT, b"" if piece.endswith(b"\n") else b"\n")

    def _replay(self, rank: int) -> Iterator[bytes]:
        position = self._first[rank]
        while True:
            self._spool.seek(position)
            position, size = _PIECE.unpack(self._spool.read(_PIECE.size))
            yield self._spool.read(size)
            if not position:
                return
