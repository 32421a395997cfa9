"""Asks the kernel whose the socket at the other end is, with sock_diag(7). psutil has no owners."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

_NETLINK_SOCK_DIAG = 4
_ERROR, _DONE, _BY_FAMILY = 2, 3, 20  # kinds of message
_REQUEST, _DUMP = 0x1, 0x300
_HEADER = struct.Struct("=IHHII")
_QUESTION = struct.Struct("=BBxxI")  # family, protocol, states
_ENDS = struct.Struct("!HH16s16s4x")  # its own port and its peer's, then their addresses
_ANY_COOKIE = b"\xff" * 8
_ANSWER = struct.Struct("=B3x40s20xII")  # family, ends, uid, inode
_ALL_STATES = 0xFFFFFFFF


class _Socket(NamedTuple):
    address: IPv4Address | IPv6Address
    port: int
    peer_port: int
    uid: int | None  # None once it is closed, as the kernel then says 0


class Peers:
    def __init__(self) -> None:
        self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

    def close(self) -> None:
        self._kernel.close()

    def check(self, listener: socket.socket) -> None:
        """Raise OSError unless the kernel tells of a socket of this process."""
        is_tcp, port = listener.type == socket.SOCK_STREAM, listener.getsockname()[1]
        protocol = socket.IPPROTO_TCP if is_tcp else socket.IPPROTO_UDP
        if os.geteuid() not in [it.uid for it in self._at_port(listener.family, protocol, port)]:
            raise OSError(errno.ENOENT, "the kernel lacks tcp_diag or udp_diag")

    def owner_of(self, connection: socket.socket) -> int | None:
        """The user who has made a TCP connection, if that is on this host and still holds it."""
        try:
            theirs, ours = connection.getpeername(), connection.getsockname()
            addresses = (ip_address(end[0]).packed for end in (theirs, ours))
            ends = _ENDS.pack(theirs[1], ours[1], *addresses)
            found = list(self._ask(connection.family, socket.IPPROTO_TCP, ends, _REQUEST))
            connection.getpeername()  # fails after a reset, when the ports may be a newcomer's
        except OSError:
            return None
        # With no such connection, the kernel answers with whatever listens at that port.
        return next((it.uid for it in found if it.peer_port == ours[1]), None)

    def senders_at(self, source: tuple[Any, ...]) -> set[int]:
        """The users with a UDP socket at a datagram's port, if one has its address too.

        All count, since a socket can send from an address other than its own.
        """
        address, found = ip_address(source[0]), list[_Socket]()
        for family in (socket.AF_INET, socket.AF_INET6):
            found += self._at_port(family, socket.IPPROTO_UDP, source[1])
        is_held = any(
            it.address == address
            or (it.address.is_unspecified and it.address.version >= address.version)
            for it in found
        )
        return {-1 if it.uid is None else it.uid for it in found} if is_held else set()

    def _at_port(self, family: int, protocol: int, port: int) -> list[_Socket]:
        found = self._ask(family, protocol, _ENDS.pack(port, 0, b"", b""), _REQUEST | _DUMP)
        return [it for it in found if it.port == port]

    def _ask(self, family: int, protocol: int, ends: bytes, flags: int) -> Iterator[_Socket]:
        body = _QUESTION.pack(family, protocol, _ALL_STATES) + ends + _ANY_COOKIE
        self._kernel.send(_HEADER.pack(_HEADER.size + len(body), _BY_FAMILY, flags, 0, 0) + body)
        while True:
            data = self._kernel.recv(1 << 16)
            while data:
                size, kind, *_ = _HEADER.unpack_from(data)
                if kind in (_ERROR, _DONE):
                    return
                yield _parsed(data[_HEADER.size : size])
                data = data[(size + 3) & ~3 :]
            if not flags & _DUMP:
                return


def _parsed(answer: bytes) -> _Socket:
    family, ends, uid, inode = _ANSWER.unpack_from(answer)
    port, peer_port, packed, _ = _ENDS.unpack(ends)
    address = ip_address(packed[:4] if family == socket.AF_INET else packed)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return _Socket(address, port, peer_port, uid if uid or inode else None)
