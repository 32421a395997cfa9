"""The host's end of the relay in one VM, and of the connections and flows that go through it."""

import asyncio
import errno
import itertools
import os
import socket
import threading
from collections.abc import Callable

from ...guest.command import EXITED, Command
from ...guest.link import widen
from ...guest.ports.multiplexer import Channel, Multiplexer, Op, Stream
from ...guest.wire import NUMBER, Kind, Payload, ProtocolError
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.definition import vm_name
from ...model.errors import VclustError
from ...model.report import describe
from ...model.states import State
from ...model.text import printable
from ...system.debug_log import ignored
from ..jobs import Jobs
from ..run.execution import Execution, reason_of
from .ports import ForwardedPort, guest_addresses

Tell = Callable[[str], None]
_IDLE_SECONDS = 120  # after which a UDP flow is forgotten


class Relay:
    """`vclust:relay` in one VM. A thread runs the command, whose streams are a socket pair here."""

    def __init__(self, job: Job, rank: int, is_for_owner: bool, tell: Tell) -> None:
        self._tell = tell
        self._fault = ""  # why the command has ended
        self.has_ended = False
        self._name = vm_name(rank)
        self._keys = itertools.count()
        self._ours, theirs = socket.socketpair()
        for end in (self._ours, theirs):
            widen(end.fileno())
        try:
            arguments = job, rank, is_for_owner, theirs
            threading.Thread(target=self._run, args=arguments, daemon=True).start()
        except RuntimeError as error:
            for end in (self._ours, theirs):
                end.close()
            raise OSError(str(error)) from None
        fd = self._ours.fileno()
        self.multiplexer = Multiplexer(asyncio.get_running_loop(), fd, fd, self._on_end)

    def open(self, op: Op, port: ForwardedPort) -> int:
        key = next(self._keys) & 0xFFFFFFFF
        self.multiplexer.send(op, key, NUMBER.pack(port.vm_port))
        return key

    def explain(self, port: ForwardedPort, code: int) -> None:
        """Say why a channel was dropped, unless its server did that."""
        if not code and self._fault:
            self._tell(f"cannot forward to {self._name}: {self._fault}")
        elif code == errno.ECONNREFUSED:
            self._tell(f"nothing listens on {port.remote}")
        elif code not in (errno.ECONNRESET, errno.EPIPE) and code in errno.errorcode:
            self._tell(f"cannot connect to {port.remote}: {os.strerror(code)}")

    def _on_end(self, fault: ProtocolError | None) -> None:
        self.has_ended = True
        with self._ours, ignored(OSError):
            self._ours.shutdown(socket.SHUT_RDWR)
        if fault:
            self._tell(f"the connections to {self._name} were lost: its relay broke the protocol")

    def _run(self, job: Job, rank: int, is_for_owner: bool, streams: socket.socket) -> None:
        def deliver(rank: int, kind: Kind, data: Payload) -> None:
            if kind is Kind.STDOUT:
                streams.sendall(data)

        with streams:
            try:
                argv = ["vclust:relay", *guest_addresses(job, rank, is_for_owner)]
                command = Command(argv, {}, caller_cwd="/")
                execution = Execution(latest_start(job), [rank], command, streams.fileno(), deliver)
                result = execution.wait()[rank]
                fault = reason_of(result)
                if result.outcome == EXITED and result.status:
                    fault = "its relay has failed. A VM that release 0.1.0 saved has none: use `nc`"
            except (VclustError, OSError) as error:
                fault = describe(error)
            self._fault = printable(fault)
            with ignored(OSError):
                streams.shutdown(socket.SHUT_RDWR)


def latest_start(job: Job) -> Job:
    """A job that has been requeued is a new cluster, with a directory of its own."""
    record = JobDirectory.of(job).read()
    if job.is_scheduled and not (record and record.state is State.RUNNING):
        latest = Jobs().current(job)
        return latest if latest.state is State.RUNNING else job
    return job


class Connection(Stream):
    """A client's TCP connection. It is read only once the guest has connected."""

    def __init__(self, relay: Relay, port: ForwardedPort, client: socket.socket) -> None:
        super().__init__(relay.multiplexer, relay.open(Op.OPEN_TCP, port), client)
        self._relay = relay
        self._port = port
        self.closed = asyncio.Event()

    def receive(self, op: Op, payload: bytes) -> None:
        if op is Op.OPENED:
            self.start()
        else:
            super().receive(op, payload)

    def on_reset(self, code: int) -> None:
        self._relay.explain(self._port, code)
        super().on_reset(code)

    def close(self) -> None:
        super().close()
        self.closed.set()


class Flow(Channel):
    """The datagrams of one sender, who has a socket of its own in the guest."""

    def __init__(
        self,
        relay: Relay,
        port: ForwardedPort,
        answer: Callable[[bytes], None],
        on_close: Callable[[], object],
    ) -> None:
        super().__init__(relay.multiplexer, relay.open(Op.OPEN_UDP, port))
        self._relay = relay
        self._port = port
        self._answer = answer
        self._on_close = on_close
        self._expiry: asyncio.TimerHandle | None = None

    def send(self, datagram: bytes) -> None:
        self._keep()
        if not self._multiplexer.is_full:
            self._send(Op.DATA, datagram)

    def receive(self, op: Op, payload: bytes) -> None:
        if op is not Op.DATA:
            super().receive(op, payload)
        self._keep()
        self._answer(payload)

    def on_reset(self, code: int) -> None:
        self._relay.explain(self._port, code)
        self.close()

    def close(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._on_close()
        super().close()

    def _keep(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.reset, 0)
