"""The ways from one host's switch to the other switches of its network. This does no I/O.

A frame for one host takes the trunk to that host, which is opened for the first such frame. A frame
for all hosts is passed along the layout's tree, so that broadcasts need one trunk for each host.
The tree also carries the frames for a host to which no trunk can be opened.

In the place of a frame's length, a trunk can carry a mark, which holds for the frames after it. It
gives the rank that has sent them, the host that they are for, or the era in which they were sent.
A rewind begins a new era, and frames of any other are dropped.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Protocol

from .arp import ArpDirectory
from .frames import LENGTH
from .layout import Layout
from .switch import MAX_QUEUED, Inlet, Outlet, Switch

MAX_WAITING = 16 << 20  # for all trunks that are being opened
_OVERHEAD = 64  # the memory that a waiting batch takes besides its bytes
_SENDER_MARK, _ERA_MARK, _TARGET_MARK = 1 << 31, 1 << 30, 1 << 29
_ALL_HOSTS = _TARGET_MARK - 1
_two_marks = struct.Struct(">II").pack


class Wire(Protocol):
    """A connection to another host, such as an asyncio transport."""

    def write(self, data: bytes, /) -> None: ...
    def get_write_buffer_size(self) -> int: ...


class TrunkEnd(Inlet):
    """This host's end of one connection."""

    is_trunk = True

    def __init__(self, switch: Switch, host: int, wire: Wire) -> None:
        super().__init__(switch, 0)
        self.host, self.wire = host, wire
        self.target = _ALL_HOSTS  # of the frames that come in now
        self.mark_era()

    def mark_era(self) -> None:
        self.wire.write((_ERA_MARK | self._switch.era).to_bytes(LENGTH))

    def _take_mark(self, mark: int) -> bool:
        if mark & _SENDER_MARK:
            self.sender = mark ^ _SENDER_MARK
        elif mark & _ERA_MARK:
            self._era = mark ^ _ERA_MARK
        elif mark & _TARGET_MARK:
            self.target = mark ^ _TARGET_MARK
        return mark >= _TARGET_MARK


class _Trunk:
    """What joins this host to one other.

    Two hosts that open at once get two connections. Each reads both and writes to its first, so no
    frame is lost, repeated or overtaken.
    """

    def __init__(self) -> None:
        self.ends: list[TrunkEnd] = []
        self.waiting: list[bytes] = []
        self.waiting_size = 0
        self.is_wanted = False  # it has been asked for, and is not to be asked for again yet
        self.has_failed = False


class _Way:
    """An outlet for frames that go to `host`, and are for `target`."""

    is_trunk = True

    def __init__(self, mesh: "Mesh", host: int, target: int) -> None:
        self._mesh, self.host, self._mark = mesh, host, _TARGET_MARK | target

    def is_plugged_since(self, moment: float) -> bool:
        return True

    def send(self, sender: int, runs: list[bytes], more_room: int = 0) -> None:
        data = b"".join((_two_marks(_SENDER_MARK | sender, self._mark), *runs))
        self._mesh.write(self.host, data, more_room)


class Mesh:
    """One switch's ways to the others of its network.

    `want` is told each host to which a trunk is needed. `join` or `give_up` is its answer.
    """

    def __init__(
        self, switch: Switch, layout: Layout, host: int, want: Callable[[int], None]
    ) -> None:
        self.layout, self.host = layout, host
        self.neighbours = layout.neighbours(host)
        self.arp = ArpDirectory(layout)
        self.waiting_size = 0
        self._switch = switch
        self._want = want
        self._trunks: dict[int, _Trunk] = {}
        self._ways: dict[tuple[int, int], Sequence[_Way]] = {}
        self._to_all = [_Way(self, it, _ALL_HOSTS) for it in self.neighbours]
        switch.mesh = self

    # For the switch.

    def ways_to(self, rank: int | None) -> Sequence[Outlet]:
        """The ways for this host's frame to a rank, or with no rank to all. One here needs none."""
        if rank is None:
            return self._to_all
        host = self.layout.host_of_rank.get(rank, self.host)
        return () if host == self.host else self._way(host, host)

    def ways_on(self, end: Inlet) -> tuple[Sequence[Outlet], bool]:
        """Where a frame from another host goes next, and whether it is for this one too."""
        assert isinstance(end, TrunkEnd)
        if end.target == self.host:
            return (), True
        if end.target == _ALL_HOSTS:
            return [way for way in self._to_all if way.host != end.host], True
        return self._way(self.layout.next_hop(self.host, end.target), end.target), False

    def is_far(self, rank: int) -> bool:
        return self.layout.host_of_rank.get(rank, self.host) != self.host

    def begin_era(self) -> None:
        self.arp.forget()
        for trunk in self._trunks.values():
            self._take_waiting(trunk)
            for end in trunk.ends:
                end.mark_era()

    def write(self, host: int, data: bytes, more_room: int = 0) -> None:
        """Send frames towards a host. What finds no room is dropped, as in any full switch."""
        trunk = self._trunk(host)
        if trunk.ends:
            if (wire := trunk.ends[0].wire).get_write_buffer_size() < MAX_QUEUED + more_room:
                wire.write(data)
            return
        if trunk.has_failed and host not in self.neighbours:
            self.write(self.layout.next_hop(self.host, host), data, more_room)
        elif trunk.waiting_size < MAX_QUEUED and self.waiting_size < MAX_WAITING:
            trunk.waiting.append(data)
            trunk.waiting_size += len(data) + _OVERHEAD
            self.waiting_size += len(data) + _OVERHEAD
        if not trunk.is_wanted:
            trunk.is_wanted = True
            self._want(host)

    # For whoever makes the connections.

    def join(self, host: int, wire: Wire) -> TrunkEnd:
        """Take a new connection, whichever host has opened it. Its bytes go to the end's `feed`."""
        trunk = self._trunk(host)
        trunk.ends.append(end := TrunkEnd(self._switch, host, wire))
        trunk.has_failed = False
        if waiting := self._take_waiting(trunk):
            wire.write(waiting)
        return end

    def leave(self, end: TrunkEnd) -> None:
        self._trunks[end.host].ends.remove(end)

    def is_joined(self, host: int) -> bool:
        return bool(self._trunk(host).ends)

    def give_up(self, host: int) -> None:
        """No trunk could be opened. What waits takes the tree, unless this is a part of that."""
        trunk = self._trunk(host)
        trunk.has_failed = not trunk.ends
        if (waiting := self._take_waiting(trunk)) and host not in self.neighbours:
            self.write(host, waiting)

    def ask_again(self, host: int) -> None:
        """Say so again whenever frames lack a trunk to that host."""
        trunk = self._trunk(host)
        trunk.is_wanted = bool(trunk.waiting)
        if trunk.is_wanted:
            self._want(host)

    def _trunk(self, host: int) -> _Trunk:
        return self._trunks.get(host) or self._trunks.setdefault(host, _Trunk())

    def _way(self, host: int, target: int) -> Sequence[_Way]:
        key = host, target
        return self._ways.get(key) or self._ways.setdefault(key, (_Way(self, *key),))

    def _take_waiting(self, trunk: _Trunk) -> bytes:
        data = b"".join(trunk.waiting)
        self.waiting_size -= trunk.waiting_size
        trunk.waiting, trunk.waiting_size = [], 0
        return data
