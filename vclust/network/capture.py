"""Holds the frames of a capture on one host, until its reader takes them."""

import time
from collections.abc import Iterable

from ..protocol.net_calls import Captured, CaptureOrder
from .frames import frames_in

_OVERHEAD = 128  # the memory that a run takes besides its bytes


class CaptureBuffer:
    def __init__(self, order: CaptureOrder, networks: Iterable[int]) -> None:
        """`networks` are those that the order's ranks are on."""
        self._ranks, self._networks = frozenset(order.ranks), frozenset(networks)
        self._room = order.room
        self._runs: list[tuple[int, bytes]] = []
        self._size = self._dropped = 0

    def offer(self, network: int, sender: int, receiver: int | None, run: bytes) -> None:
        """With no `receiver`, the frames go to all of the network."""
        is_received = network in self._networks if receiver is None else receiver in self._ranks
        if self._ranks and sender not in self._ranks and not is_received:
            return
        if self._size < self._room:
            self._runs.append((_now(), run))
            self._size += len(run) + _OVERHEAD
        else:
            self._dropped += sum(1 for _ in frames_in(run))

    def take(self) -> Captured:
        taken = Captured(self._runs, self._dropped, _now())
        self._runs, self._size, self._dropped = [], 0, 0
        return taken


def _now() -> int:
    return time.time_ns() // 1000
