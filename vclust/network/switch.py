"""A private network of a cluster's VMs, on one host: a learning Ethernet switch.

Each port is a socket pair with one QEMU, so there is no address that another cluster could join.
If the network has VMs on other hosts, its `Mesh` leads to those.
"""

import os
import struct
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ..guest.link import Outbox, read_ready
from ..guest.loop import Reactor
from ..guest.setup.network import BLANK, mac
from .frames import ETHERNET_HEADER, LENGTH, MAX_FRAME

if TYPE_CHECKING:
    from .capture import CaptureBuffer
    from .mesh import Mesh
    from .shaper import Shaper

MAX_QUEUED = 1 << 20
MOST_READ, _LEAST_READ = 1 << 17, 1 << 11
_MAX_ADDRESSES = 1 << 17
_ARP, _RARP = 0x0806, 0x8035
_BLANK = mac(BLANK)[-2:]
_HEAD = LENGTH + ETHERNET_HEADER
_length_at = struct.Struct(">I").unpack_from
_fields_of = struct.Struct(">4x6s6sH").unpack  # a head's destination, source and type


class Outlet(Protocol):
    """Where a switch can send frames: a port, or a way to other hosts."""

    is_trunk: bool

    def is_plugged_since(self, moment: float) -> bool: ...
    def send(self, sender: int, runs: list[bytes], more_room: int = 0) -> None: ...


class Inlet:
    """A stream of frames into a switch."""

    is_trunk = False

    def __init__(self, switch: "Switch", sender: int) -> None:
        self.sender = sender  # the rank of the frames that come in now
        self._switch = switch
        self._held, self._era = b"", switch.era

    @property
    def read_size(self) -> int:
        """The most to read at once. Under faults, each frame is work for each port."""
        if not self._switch.shaper:
            return MOST_READ
        return max(MOST_READ // (len(self._switch.ports) or 1), _LEAST_READ)

    def feed(self, more: bytes | memoryview) -> bool:
        """Forward the whole frames so far. Return False if the stream is not one of frames.

        Frames in a row that have the same length and header are routed as one run.
        """
        data = self._held + more
        batches: dict[Outlet, list[bytes]] = {}
        switch, start, last = self._switch, 0, len(data)
        routed = None  # the last header, for which `ways` holds
        while last - start >= LENGTH:
            (size,) = _length_at(data, start)
            if size > MAX_FRAME:
                if batches:
                    self._send(batches)
                if not self._take_mark(size):
                    return False
                start, routed = start + LENGTH, None
                continue
            if (end := start + LENGTH + size) > last:
                break
            if size >= ETHERNET_HEADER and self._era == switch.era:
                destination, source, kind = header = _fields_of(head := data[start : start + _HEAD])
                if kind == _RARP and source.endswith(_BLANK):  # QEMU announces each clone so
                    start = end
                    continue
                step = end - start
                while kind != _ARP and data.startswith(head, end) and end + step <= last:
                    end += step
                run = data[start:end]
                if header != routed or kind == _ARP:
                    ways = switch.route(self, destination, source, run if kind == _ARP else b"")
                    routed = header
                if switch.captures:
                    switch.capture(self, run)
                for outlet in switch.shaper.intercept(self, run, ways) if switch.shaper else ways:
                    batches.setdefault(outlet, []).append(run)
            start = end
        self._held = data[start:]
        self._send(batches)
        return True

    def _send(self, batches: dict[Outlet, list[bytes]]) -> None:
        for outlet, runs in batches.items():
            outlet.send(self.sender, runs)
        batches.clear()

    def _take_mark(self, mark: int) -> bool:
        """Heed a mark, and say whether it is one. Only trunks carry marks."""
        return False


class Port(Inlet):
    """A rank's place on a network, which outlasts its QEMU."""

    def __init__(self, switch: "Switch", reactor: Reactor, rank: int) -> None:
        super().__init__(switch, rank)
        self.rank = rank
        self.network = switch.network
        self._reactor = reactor

    def plug(self, fd: int) -> None:
        """Use that connection from now on."""
        self.unplug()
        self._fd, self._held, self._outbox = fd, b"", Outbox(self._reactor, fd)
        self._era, self._plugged_at = self._switch.era, time.monotonic()
        self.bytes_in = self.bytes_out = 0
        self._switch.ports.add(self)
        os.set_blocking(fd, False)
        self._reactor.add_reader(fd, self._receive)

    def unplug(self) -> None:
        if self in self._switch.ports:
            self._switch.ports.remove(self)
            self._outbox.discard()
            self._reactor.remove_reader(self._fd)
            os.close(self._fd)

    def is_plugged_since(self, moment: float) -> bool:
        """Whether it still has the connection that it had then."""
        return self in self._switch.ports and self._plugged_at <= moment

    def send(self, sender: int, runs: list[bytes], more_room: int = 0) -> None:
        if self._outbox.pending < MAX_QUEUED + more_room:  # else dropped, as any full switch does
            self._outbox.write(data := b"".join(runs))
            self.bytes_out += len(data)

    def _receive(self) -> None:
        if (data := read_ready(self._fd, self.read_size)) is None:
            return
        self.bytes_in += len(data)
        if not data or not self.feed(data):
            self.unplug()


class Switch:
    """One network's ports on this host, and the choice of where each frame goes."""

    def __init__(self, reactor: Reactor, network: int = 0) -> None:
        self.network = network  # its number in the cluster
        self._reactor = reactor
        self._learnt: dict[bytes, int] = {}  # the rank that has last sent from each address
        self.of_rank: dict[int, Port] = {}
        self.ports: set[Port] = set()  # those that are plugged in
        self.era = 0
        self.mesh: Mesh | None = None
        self.shaper: Shaper | None = None  # while there are faults
        self.captures: Sequence[CaptureBuffer] = ()

    def plug(self, fd: int, rank: int) -> None:
        """Put that connection on the rank's port."""
        self.of_rank.setdefault(rank, Port(self, self._reactor, rank)).plug(fd)

    def begin_era(self, number: int) -> None:
        """Unplug every rank, and tell the other hosts that what follows is of that era."""
        self.era = number
        self._learnt.clear()
        for port in self.of_rank.values():
            port.unplug()
        if self.mesh:
            self.mesh.begin_era()

    def route(
        self, origin: Inlet, destination: bytes, source: bytes, arp: bytes
    ) -> Sequence[Outlet]:
        """Where frames with those addresses go. `arp` is the frame, if it is of that kind."""
        if len(self._learnt) >= _MAX_ADDRESSES:
            self._learnt.clear()
        if not source[0] & 1:  # a group address is nobody's
            self._learnt[source] = origin.sender
        rank, mesh = self._rank_at(destination), self.mesh
        if not mesh:
            return self._ports_for(rank, origin)
        if arp:
            mesh.arp.hear(origin.sender, arp)
        if origin.is_trunk:
            ways, is_for_here = mesh.ways_on(origin)
        elif arp and destination[0] & 1:
            ways, is_for_here = mesh.ways_to(mesh.arp.rank_to_ask(origin.sender, arp)), True
        else:
            ways, is_for_here = mesh.ways_to(rank), True
        if not is_for_here or (rank is not None and mesh.is_far(rank)):
            return ways
        return [*self._ports_for(rank, origin), *ways]

    def capture(self, origin: Inlet, run: bytes) -> None:
        """Offer a run to the captures, on its sender's host alone, so that none gets it twice."""
        if not origin.is_trunk:
            for capture in self.captures:
                capture.offer(self.network, origin.sender, self._rank_at(run[4:10]), run)

    def _rank_at(self, address: bytes) -> int | None:
        if (rank := self._learnt.get(address)) is None and self.mesh:
            return self.mesh.layout.rank_of_mac.get(address)
        return rank

    def _ports_for(self, rank: int | None, origin: Inlet) -> list[Port]:
        if rank is not None and (port := self.of_rank.get(rank)) and port in self.ports:
            return [] if port is origin else [port]
        return [port for port in self.ports if port is not origin]
