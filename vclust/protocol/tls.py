"""Mutual TLS within one cluster, with the certificates of its job directory."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..model.errors import VclustError
from ..model.units import PortRange
from ..system.debug_log import debug, ignored
from . import listening
from .certificates import AUTHORITY, MEMBER, MEMBER_NAME
from .peer import Stream

CONNECT_SECONDS = 10
CONNECTS_AT_ONCE = 64
Context = ssl.SSLContext
_HANDSHAKES = 64  # each holds memory, and anybody can begin one
_CHUNK = 256 << 10
# A peer that has vanished is given up after about a minute.
_KEEP_ALIVE = ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4))


class Purpose:
    """A connection's first line, which says what it is for."""

    CALLS = b"calls\n"  # the RPC
    STREAMS = b"streams\n"  # commands, in frames
    TRUNK = b"trunk %d %d\n"  # Ethernet frames: of that network, from that host


def context(directory: Path, server: bool) -> ssl.SSLContext:
    result = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    result.minimum_version = ssl.TLSVersion.TLSv1_3
    result.verify_mode = ssl.CERT_REQUIRED
    if server:  # no session is ever resumed, and its tickets are slow to make
        result.num_tickets = 0
    result.load_verify_locations(directory / AUTHORITY)
    result.load_cert_chain(directory / MEMBER)
    return result


def listen(ports: PortRange | None) -> socket.socket:
    """Listen on every address, at one of those ports, or else at one that the kernel chooses."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    first, last = ports or (0, 0)
    count, start = last - first + 1, int.from_bytes(os.urandom(2))
    for step in range(count):
        address = "", first + (start + step) % count
        try:
            return socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        except OSError as error:
            if not ports or error.errno != errno.EADDRINUSE:
                raise
    raise VclustError(
        f"every port from {first} to {last} is taken.",
        "Widen `port-range` in config.yaml, or else Slurm's SrunPortRange.",
    )


async def connect(
    tls: Context, address: str, port: int, greeting: bytes, seconds: float = CONNECT_SECONDS
) -> Stream:
    """Return once the peer has answered `greeting`. Raise OSError, with a message."""
    writer = None
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection(
                address, port, ssl=tls, server_hostname=MEMBER_NAME, limit=_CHUNK
            )
            writer.write(greeting)
            await reader.readexactly(1)
            _keep_alive(writer)
            return reader, writer
    except (OSError, EOFError) as error:
        if writer:
            writer.transport.abort()
        cause = "no answer" if isinstance(error, TimeoutError | EOFError) else str(error)
        if isinstance(error, ConnectionRefusedError):
            raise ConnectionRefusedError(f"{address}, port {port}: nothing listens there") from None
        raise OSError(f"{address}, port {port}: {cause}") from None


async def accept_all(
    listener: socket.socket, tls: Context, serve: Callable[[Stream, bytes], Awaitable[None]]
) -> None:
    """Serve each member of the cluster that connects, with its first line."""
    handshakes = asyncio.Semaphore(_HANDSHAKES)

    async def admit(connection: socket.socket) -> None:
        try:
            stream, greeting = await _accept(tls, connection)
        except (OSError, ValueError) as error:
            debug("a handshake failed: %r", error)
            return
        finally:
            handshakes.release()
        await serve(stream, greeting)

    with listener:
        await listening.accept_all(listener, admit, handshakes)


async def _accept(tls: Context, connection: socket.socket) -> tuple[Stream, bytes]:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK)
    protocol = asyncio.StreamReaderProtocol(reader)
    async with asyncio.timeout(CONNECT_SECONDS):
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection, ssl=tls)
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        greeting = await reader.readline()
    _keep_alive(writer)
    writer.write(b"\n")
    return (reader, writer), greeting


def _keep_alive(writer: asyncio.StreamWriter) -> None:
    with ignored(OSError, AttributeError):  # it may be closed already
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE:
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


async def relay(far: Stream, plain: socket.socket) -> None:
    """Copy both ways until one side ends. The rest of vclust then deals only in descriptors."""
    near = await asyncio.open_unix_connection(sock=plain, limit=_CHUNK)
    copies = [asyncio.create_task(_copy(a[0], b[1])) for a, b in ((far, near), (near, far))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()
        for _, writer in (near, far):
            writer.close()
    for _, writer in (near, far):
        with ignored(OSError):
            await writer.wait_closed()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with ignored(OSError):
        while data := await reader.read(_CHUNK):
            with ignored(OSError):  # what that side sent last is still to be read
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
