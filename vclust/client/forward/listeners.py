"""Takes this host's ports, and finds others in place of those that cannot be had."""

import errno
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.report import Reporter
from ...system.directories import host_name
from .ports import LOCALHOST, ForwardedPort, Wanted

# Clients try `localhost` in both families, so nobody else may have the port in the other one.
_BOTH_FAMILIES = {
    LOCALHOST: ("127.0.0.1", "::1"),
    "0.0.0.0": ("0.0.0.0", "::"),
    "::": ("0.0.0.0", "::"),
}
_REPLACED = {errno.EADDRINUSE: "is taken", errno.EACCES: "is privileged"}
_TRIES = 100
_IP_PKTINFO = 8


class Listener(NamedTuple):
    rank: int
    port: ForwardedPort
    sockets: list[socket.socket]


def listen(
    job: Job, wanted: Sequence[Wanted], reporter: Reporter, stack: ExitStack
) -> list[Listener]:
    """Those that can have their own port go first, so that no replacement takes it."""
    own = _own_targets(job, wanted)
    taken, faults = dict[int, list[socket.socket]](), dict[int, str]()
    for index, (_, port) in enumerate(wanted):
        if (port.port, port.protocol) in own:
            faults[index] = "is a host rank's own"
        elif port.port:
            with _explained(port):
                try:
                    taken[index] = _take(port, port.port, stack)
                except OSError as error:
                    if error.errno not in _REPLACED:
                        raise
                    faults[index] = _REPLACED[error.errno]
    listeners = []
    for index, (rank, port) in enumerate(wanted):
        sockets = taken.get(index) or _take_any(port, stack)
        used = replace(port, port=sockets[0].getsockname()[1])
        if index in faults:
            reporter.notice(
                f"port {port.port} {faults[index]}, so {used.remote} is at {used.local}"
            )
        listeners.append(Listener(rank, used, sockets))
    return listeners


def _own_targets(job: Job, wanted: Sequence[Wanted]) -> set[tuple[int, str]]:
    """The ports of `host` ranks on this host. To listen on one would forward it to itself."""
    directory = JobDirectory.of(job)
    placement = directory.read_placement()
    here = {it.host for it in directory.endpoints.read() or () if it.hostname == host_name()}
    return {
        (port.vm_port, port.protocol)
        for rank, port in wanted
        if not placement.slots[rank].is_vm and placement.host(rank) in here
    }


def _explained(port: ForwardedPort) -> AbstractContextManager[None]:
    return os_errors_as(UsageError, f"cannot listen on {port.address} for {port.remote}")


def _take_any(port: ForwardedPort, stack: ExitStack) -> list[socket.socket]:
    for _ in range(_TRIES):
        with _explained(port):
            try:
                return _take(port, 0, stack)
            except OSError as error:  # it may be free in one family only
                if error.errno != errno.EADDRINUSE:
                    raise
    raise VclustError(f"this host has no free port for {port.remote}.")


def _take(port: ForwardedPort, number: int, stack: ExitStack) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    with ExitStack() as attempt:
        for address in _BOTH_FAMILIES.get(port.address, (port.address,)):
            try:
                sockets.append(_bound(address, number, port.protocol, attempt))
            except OSError as error:  # a host may have no IPv6
                if not sockets or error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
            number = sockets[0].getsockname()[1]
        stack.push(attempt.pop_all())
    return sockets


def _bound(address: str, number: int, protocol: str, stack: ExitStack) -> socket.socket:
    is_ipv6, is_tcp = ":" in address, protocol == "tcp"
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    kind = socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM
    result = stack.enter_context(socket.socket(family, kind))
    result.setblocking(False)
    if is_ipv6:
        result.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    if is_tcp:  # for UDP, this would let another user share the port
        result.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    elif is_ipv6:  # an answer must come from the address that was asked
        result.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
    else:
        result.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
    result.bind((address, number))
    if is_tcp:
        result.listen(socket.SOMAXCONN)
        stack.callback(result.shutdown, socket.SHUT_RDWR)  # a fork may have a copy
    return result
