"""A private network of a cluster's VMs, on one host: a learning Ethernet switch.

Each port is a socket pair with one QEMU, so there is no address that another cluster could join.
A trunk is a port to another host's switch. All hosts are joined directly, so no frame passes from
one trunk to another, and none can loop.
"""

import os
from collections import defaultdict

from ..guest.link import Outbox
from ..guest.loop import Reactor

_LENGTH = 4  # QEMU puts a frame's length before it
_ETHERNET_HEADER = 14
_MAX_FRAME = 68 << 10
_MAX_QUEUED = 1 << 20
_MAX_ADDRESSES = 1 << 17


class Port:
    """A rank's place on a network, which outlasts its QEMU. With no rank, it is a trunk."""

    def __init__(self, switch: "Switch", reactor: Reactor, rank: int | None) -> None:
        self.rank = rank
        self.network = switch.network
        self.is_trunk = rank is None
        self._switch = switch
        self._reactor = reactor

    def plug(self, fd: int) -> None:
        """Use that connection from now on."""
        self.unplug()
        self._fd, self._held, self._outbox = fd, b"", Outbox(self._reactor, fd)
        self._switch.ports.add(self)
        os.set_blocking(fd, False)
        self._reactor.add_reader(fd, self._receive)

    def unplug(self) -> None:
        if self in self._switch.ports:
            self._switch.ports.remove(self)
            self._outbox.discard()
            self._reactor.remove_reader(self._fd)
            os.close(self._fd)

    def _receive(self) -> None:
        try:
            data = os.read(self._fd, 1 << 17)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or not self._forward(self._held + data):
            self.unplug()

    def _forward(self, data: bytes) -> bool:
        batches: dict[Port, list[bytes]] = defaultdict(list)
        start = 0
        while len(data) - start >= _LENGTH:
            size = int.from_bytes(data[start : start + _LENGTH])
            if size > _MAX_FRAME:
                return False
            end = start + _LENGTH + size
            if end > len(data):
                break
            frame, start = data[start:end], end
            if size >= _ETHERNET_HEADER:
                for port in self._switch.route(self, frame[4:10], frame[10:16]):
                    batches[port].append(frame)
        self._held = data[start:]
        for port, frames in batches.items():
            if port._outbox.pending < _MAX_QUEUED:  # else dropped, as any full switch does
                port._outbox.write(b"".join(frames))
        return True


class Switch:
    def __init__(self, reactor: Reactor, network: int = 0) -> None:
        self.network = network  # its number in the cluster
        self._reactor = reactor
        self._learnt: dict[bytes, Port] = {}
        self._of_rank: dict[int, Port] = {}
        self.ports: set[Port] = set()  # those that are plugged in

    def plug(self, fd: int, rank: int | None = None) -> Port:
        """Put that connection on the rank's port, or on a new trunk."""
        port = Port(self, self._reactor, rank)
        if rank is not None:
            port = self._of_rank.setdefault(rank, port)
        port.plug(fd)
        return port

    def route(self, origin: Port, destination: bytes, source: bytes) -> list[Port]:
        if len(self._learnt) >= _MAX_ADDRESSES:
            self._learnt.clear()
        if not source[0] & 1:  # a group address is nobody's
            self._learnt[source] = origin
        known = self._learnt.get(destination)
        candidates = [known] if known and known in self.ports else self.ports
        return [p for p in candidates if p is not origin and not (p.is_trunk and origin.is_trunk)]
