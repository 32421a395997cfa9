"""A private network of a cluster's VMs, on one host: a learning Ethernet switch.

Each port is a socket pair with one QEMU, so there is no address that another cluster could join.
A trunk is a port to another host's switch. All hosts are joined directly, so no frame passes from
one trunk to another, and none can loop.

In the place of a frame's length, a trunk can carry a mark, which holds for the frames after it. One
kind gives the rank that has sent them, and the other the era in which it has. A rewind begins a new
era, and frames of any other are dropped. A guest that sends a mark is unplugged.
"""

import os
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..guest.link import Outbox
from ..guest.loop import Reactor
from .frames import ETHERNET_HEADER, LENGTH, MAX_FRAME

if TYPE_CHECKING:
    from .capture import CaptureBuffer
    from .shaper import Shaper

_MAX_QUEUED = 1 << 20
_MOST_READ, _LEAST_READ = 1 << 17, 1 << 11
_MAX_ADDRESSES = 1 << 17
_SENDER_MARK, _ERA_MARK = 1 << 31, 1 << 30
_length_at = struct.Struct(">I").unpack_from
_head_at = struct.Struct(">I6s6s").unpack_from  # the length, the destination and the source


class Port:
    """A rank's place on a network, which outlasts its QEMU. With no rank, it is a trunk."""

    def __init__(self, switch: "Switch", reactor: Reactor, rank: int | None) -> None:
        self.rank = rank
        self.network = switch.network
        self.is_trunk = rank is None
        self.sender = rank or 0  # of the frames that come in now
        self._switch = switch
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
        if self.is_trunk:
            self.mark_era()

    def unplug(self) -> None:
        if self in self._switch.ports:
            self._switch.ports.remove(self)
            self._outbox.discard()
            self._reactor.remove_reader(self._fd)
            os.close(self._fd)

    def is_plugged_since(self, moment: float) -> bool:
        """Whether it still has the connection that it had then."""
        return self in self._switch.ports and self._plugged_at <= moment

    def mark_era(self) -> None:
        self._outbox.write((_ERA_MARK | self._switch.era).to_bytes(LENGTH))

    def send(self, sender: int, runs: list[bytes], more_room: int = 0) -> None:
        if self._outbox.pending < _MAX_QUEUED + more_room:  # else dropped, as any full switch does
            if self.is_trunk:
                runs.insert(0, (_SENDER_MARK | sender).to_bytes(LENGTH))
            self._outbox.write(data := b"".join(runs))
            self.bytes_out += len(data)

    def _receive(self) -> None:
        # Under faults, a flood is work for each frame and each port, while all others wait.
        share = len(self._switch.ports) if self._switch.shaper else 1
        try:
            data = os.read(self._fd, max(_MOST_READ // share, _LEAST_READ))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.bytes_in += len(data)
        if not data or not self._forward(self._held + data):
            self.unplug()

    def _forward(self, data: bytes) -> bool:
        """Frames in a row that have the same length and addresses are routed as one run."""
        batches: dict[Port, list[bytes]] = defaultdict(list)
        switch, start, last = self._switch, 0, len(data)
        while last - start >= LENGTH:
            (size,) = _length_at(data, start)
            if size > MAX_FRAME:
                if not self._take_mark(size):
                    return False
                start += LENGTH
                continue
            if (end := start + LENGTH + size) > last:
                break
            if size >= ETHERNET_HEADER and self._era == switch.era:
                head = _head_at(data, start)
                while end + LENGTH + size <= last and _head_at(data, end) == head:
                    end += LENGTH + size
                run, ports = data[start:end], switch.route(self, head[1], head[2])
                if switch.captures:
                    switch.capture(self, run)
                if switch.shaper:
                    ports = switch.shaper.intercept(self, run, ports)
                for port in ports:
                    batches[port].append(run)
            start = end
        self._held = data[start:]
        for port, runs in batches.items():
            port.send(self.sender, runs)
        return True

    def _take_mark(self, mark: int) -> bool:
        if not self.is_trunk or mark < _ERA_MARK:
            return False
        if mark & _SENDER_MARK:
            self.sender = mark ^ _SENDER_MARK
        else:
            self._era = mark ^ _ERA_MARK
        return True


class Switch:
    def __init__(self, reactor: Reactor, network: int = 0) -> None:
        self.network = network  # its number in the cluster
        self._reactor = reactor
        self._learnt: dict[bytes, Port] = {}
        self._far_ranks: dict[bytes, int] = {}  # of the addresses that were learnt on trunks
        self.of_rank: dict[int, Port] = {}
        self.ports: set[Port] = set()  # those that are plugged in
        self.era = 0
        self.shaper: Shaper | None = None  # while there are faults
        self.captures: Sequence[CaptureBuffer] = ()

    def plug(self, fd: int, rank: int | None = None) -> Port:
        """Put that connection on the rank's port, or on a new trunk."""
        port = Port(self, self._reactor, rank)
        if rank is not None:
            port = self.of_rank.setdefault(rank, port)
        port.plug(fd)
        return port

    def begin_era(self, number: int) -> None:
        """Unplug every rank, and tell the other hosts that what follows is of that era."""
        self.era = number
        self._forget_addresses()
        for port in self.of_rank.values():
            port.unplug()
        for trunk in self.ports:
            trunk.mark_era()

    def route(self, origin: Port, destination: bytes, source: bytes) -> list[Port]:
        if len(self._learnt) >= _MAX_ADDRESSES:
            self._forget_addresses()
        if not source[0] & 1:  # a group address is nobody's
            self._learnt[source] = origin
            if origin.is_trunk:
                self._far_ranks[source] = origin.sender
        known = self._learnt.get(destination)
        if known and known in self.ports:
            return [] if known is origin or (known.is_trunk and origin.is_trunk) else [known]
        return [p for p in self.ports if p is not origin and not (p.is_trunk and origin.is_trunk)]

    def capture(self, origin: Port, run: bytes) -> None:
        """Only the sender's host captures a frame, so that none is captured twice."""
        if not origin.is_trunk:
            receiver, destination = None, run[4:10]
            if known := self._learnt.get(destination):
                receiver = self._far_ranks[destination] if known.is_trunk else known.rank
            for capture in self.captures:
                capture.offer(self.network, origin.sender, receiver, run)

    def _forget_addresses(self) -> None:
        self._learnt.clear()
        self._far_ranks.clear()
