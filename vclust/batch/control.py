"""How a client reaches the launcher: at its socket, or through a node agent."""

import socket
from collections.abc import Iterator
from contextlib import suppress

from ..guest import wire
from ..jobs.cluster_dir import LAUNCHER_SOCKET, cluster_path
from ..jobs.record import Job
from ..system import sockets
from ..system.debug_log import ignored


def _ask(job: Job, request: str) -> socket.socket | None:
    connection = sockets.connect(cluster_path(job) / LAUNCHER_SOCKET)
    if connection:
        with suppress(ConnectionError):
            connection.sendall(sockets.line(request=request))
    return connection


def request_cancel(job: Job) -> None:
    if connection := _ask(job, "cancel"):
        connection.close()


def follow_start(job: Job) -> Iterator[sockets.Message]:
    """Progress, notices and `ready`. The deadline is the launcher's, which hangs up at the end."""
    if connection := _ask(job, "follow"):
        with connection, connection.makefile("rb") as stream:
            yield from sockets.messages(stream)


def divert(connection: socket.socket, **purpose: object) -> socket.socket:
    """Turn a connection to a node agent into one of JSON lines. Its first line is the go-ahead."""
    with ignored(OSError):  # reading finds that out
        connection.sendall(wire.frame(wire.Kind.DIVERT, 0, wire.encode(purpose)))
    return connection
