"""A VM's screen as a forwarded port. It leads to QEMU's VNC server, and needs no guest agent."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...guest.command import Command
from ...guest.ports.multiplexer import set_abortive
from ...guest.wire import Kind, Payload
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.report import describe
from ...model.text import printable
from ...protocol.streams import DISPLAY
from ...system.debug_log import ignored
from ..run.execution import Execution, reason_of
from .ports import SCREEN, Access, ForwardedPort, Wanted
from .relays import latest_start

_FIRST_PORT = 5900  # that of VNC's display :0


def screen_port(job: Job, rank: int, port: int | None, access: Access) -> Wanted:
    """The port to listen on for the VM's screen. Raise UsageError if it has none."""
    name = vm_name(rank)
    if port is None:
        port = _FIRST_PORT + rank if _FIRST_PORT + rank <= 65535 else 0
    if type(port) is not int or not 0 <= port <= 65535:
        raise UsageError(f"a port is a number from 0 to 65535, not {port!r}.")
    if not JobDirectory.of(job).read_placement().slots[rank].is_vm:
        raise UsageError(f"{name} is a host rank, and has no screen.")
    check = Execution(job, [rank], Command([DISPLAY, "check"], {}), None, lambda *_: None)
    if (result := check.wait()[rank]).status:
        raise VclustError(f"cannot reach the screen of {name}: {reason_of(result)}.")
    return Wanted(rank, ForwardedPort(access.address, port, name, name, SCREEN, "tcp"))


class Viewer:
    """A VNC client's connection. A thread runs the command that it is the streams of."""

    def __init__(
        self, job: Job, rank: int, client: socket.socket, tell: Callable[[str], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._client = client
        self._tell = tell
        self.closed = asyncio.Event()
        client.setblocking(True)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        set_abortive(client, False)
        copy = client.dup()
        try:
            threading.Thread(target=self._run, args=(job, rank, copy), daemon=True).start()
        except RuntimeError as error:
            copy.close()
            raise OSError(str(error)) from None

    def close(self) -> None:
        with ignored(OSError):
            self._client.shutdown(socket.SHUT_RDWR)

    def _run(self, job: Job, rank: int, client: socket.socket) -> None:
        def deliver(rank: int, kind: Kind, data: Payload) -> None:
            try:
                client.sendall(data)
            except OSError:
                raise BrokenPipeError from None

        with client:
            try:
                command, stdin = Command([DISPLAY], {}), client.fileno()
                execution = Execution(latest_start(job), [rank], command, stdin, deliver)
                fault = reason_of(execution.wait()[rank])
            except (VclustError, OSError) as error:
                fault = describe(error) if _is_connected(client) else ""
            if fault:
                self._tell(f"cannot show {vm_name(rank)}: {printable(fault)}")
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self.closed.set)


def _is_connected(client: socket.socket) -> bool:
    """A viewer that is closed in the middle of a picture resets its connection."""
    with suppress(OSError):
        return bool(client.getpeername())
    return False
