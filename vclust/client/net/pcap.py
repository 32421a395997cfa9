"""Turns what the hosts have captured into the records of a pcap file, in the order of time."""

import struct
from collections.abc import Sequence

from ...network.frames import LENGTH, MAX_FRAME, frames_in
from ...protocol.net_calls import Captured

_MAGIC, _VERSION, _ETHERNET = 0xA1B2C3D4, (2, 4), 1
HEADER = struct.pack("<IHHiIII", _MAGIC, *_VERSION, 0, 0, MAX_FRAME, _ETHERNET)
_RECORD = struct.Struct("<IIII")


class Records:
    def __init__(self) -> None:
        self._late: list[tuple[int, bytes]] = []
        self.frames = 0

    def of(self, hosts: Sequence[Captured]) -> bytes:
        """The records of one reading of all hosts. With none, those that were kept back.

        Hosts are not read at the same instant, so frames after the earliest wait for one reading.
        """
        until = min((it.until for it in hosts), default=0)
        new = [run for it in hosts for run in it.runs]
        runs = self._late + [run for run in new if run[0] <= until]
        self._late = [run for run in new if run[0] > until]
        parts = []
        for moment, run in sorted(runs, key=lambda it: it[0]):
            for frame in frames_in(run):
                size = len(frame) - LENGTH
                parts += [_RECORD.pack(*divmod(moment, 10**6), size, size), frame[LENGTH:]]
                self.frames += 1
        return b"".join(parts)
