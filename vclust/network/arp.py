"""Answers from the placement which VM has an address, so that only its host is asked by ARP.

The reply is still that VM's own. So one that is off, paused or cut off stays silent, and one that
has changed its hardware address gives the new one.
"""

import struct
import time
from collections.abc import Callable

from .frames import LENGTH
from .layout import Layout

_PACKET = struct.Struct(">6x6s2x6sH6x4s6x4s")
_IPV4_ON_ETHERNET, _REQUEST = b"\x00\x01\x08\x00\x06\x04", 1
_REPLY_SECONDS = 0.5  # guests ask again after a second
_SEARCH_PAUSE_SECONDS = 2


class ArpDirectory:
    def __init__(self, layout: Layout, clock: Callable[[], float] = time.monotonic) -> None:
        self._layout = layout
        self._clock = clock
        self._moved: set[bytes] = set()  # addresses that another VM than their own has used last
        self._search_at: dict[bytes, float] = {}  # for addresses whose own VM has not replied

    def forget(self) -> None:
        self._search_at.clear()

    def hear(self, sender: int, frame: bytes) -> None:
        """Learn from any ARP frame who uses its sender's address."""
        if len(frame) >= LENGTH + _PACKET.size:
            address = _PACKET.unpack_from(frame, LENGTH)[3]
            if (owner := self._layout.rank_of_address.get(address)) is not None:
                self._search_at.pop(address, None)
                (self._moved.discard if owner == sender else self._moved.add)(address)

    def rank_to_ask(self, sender: int, frame: bytes) -> int | None:
        """The one VM that needs this broadcast, or None if it is for all."""
        if len(frame) < LENGTH + _PACKET.size:
            return None
        layout = self._layout
        source, kind, operation, address, wanted = _PACKET.unpack_from(frame, LENGTH)
        if (kind, operation) != (_IPV4_ON_ETHERNET, _REQUEST) or wanted in self._moved:
            return None
        if not sender == layout.rank_of_mac.get(source) == layout.rank_of_address.get(address):
            return None  # all hosts have to learn where those addresses are
        if (owner := layout.rank_of_address.get(wanted, sender)) == sender:
            return None
        now = self._clock()
        if now < self._search_at.setdefault(wanted, now + _REPLY_SECONDS):
            return owner
        self._search_at[wanted] = now + _SEARCH_PAUSE_SECONDS  # another VM may have taken it over
        return None
