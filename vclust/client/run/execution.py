"""One command, running in some ranks of a job."""

import os
import queue
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ...guest import wire
from ...guest.command import LOST, SKIPPED, TIMED_OUT, Command, Result
from ...guest.link import widen
from ...guest.wire import NUMBER, Kind, Payload
from ...jobs.record import Job
from ...jobs.routes import LOST_WITH_AGENT, open_routes
from ...model.errors import Cause, UsageError, VclustError
from ...protocol import envelope
from ...protocol.streams import CommandEnded, RunCommand
from ...system import codec
from ...system.debug_log import ignored
from .stdin_feeder import Feeder
from .watchdog import Watchdog

# Takes a rank, STDOUT or STDERR, and bytes that are valid during the call. It may block, which
# slows the command down, or raise BrokenPipeError, which the command then gets too.
Sink = Callable[[int, Kind, Payload], None]

# What the node agent may have to hold for one client, however many ranks there are.
_ALL_WINDOWS = 16 << 20
_MIN_WINDOW = 16 << 10


def with_caller(command: Command) -> Command:
    """The command with this process's directory and environment, which host ranks take."""
    here = None
    with suppress(FileNotFoundError):
        here = os.getcwd()
    if command.terminal:
        command = command._replace(env={"TERM": os.environ.get("TERM", "xterm")} | command.env)
    return command._replace(caller_env=dict(os.environ), caller_cwd=here)


def reason_of(result: Result) -> str:
    """As a whole sentence. The reason for a loss has the VM as its subject."""
    return f"the VM {result.reason}" if result.outcome == LOST else result.reason


class Execution:
    """A command in some ranks. Every rank gets a copy of what can be read from `stdin`."""

    def __init__(
        self, job: Job, ranks: Sequence[int], command: Command, stdin: int | None, sink: Sink
    ) -> None:
        self._sink = sink
        self._job = job
        self._ranks = ranks
        self._stdin = stdin
        self._window = max(_MIN_WINDOW, min(wire.MAX_WINDOW, _ALL_WINDOWS // len(ranks)))
        self._owed = dict.fromkeys(ranks, 0)
        self._broken: set[Kind] = set()
        self._feeder = Feeder(ranks, self._window, partial(self._send, Kind.STDIN))
        self._sending = threading.Lock()
        self._requests: queue.SimpleQueue[tuple[Kind, bytes] | None] = queue.SimpleQueue()
        self.results: dict[int, Result] = {}
        self.on_notice: Callable[[int, str], None] = lambda rank, text: None
        self.is_for_all = False  # then a VM that is off or paused on purpose is SKIPPED
        self._is_job_ending = False  # as a result has told
        self._command = command
        if len(self._request(ranks)) > wire.MAX_REQUEST - 4096:
            raise UsageError(f"the command is past the limit of {wire.MAX_REQUEST >> 20} MiB.")
        self._hosts: dict[socket.socket, list[int]] = {}
        self._socket_of: dict[int, socket.socket] = {}
        self._has_started = False

    def start(self) -> None:
        """Start the command. Call `wait` next, since only that tidies up."""
        self._has_started = True
        for here, connection in open_routes(self._job, self._ranks):
            if isinstance(connection, str):
                self._lose(here, Result.lost(connection))
                continue
            widen(connection.fileno())
            self._hosts.setdefault(connection, []).extend(here)  # hosts may share one
            self._socket_of |= dict.fromkeys(here, connection)
            self._send(Kind.RUN, here[0], self._request(here))
        self._watchdog = Watchdog(list(self._hosts), self._command.timeout)
        threading.Thread(target=self._send_requests, daemon=True).start()
        self._feeder.start(self._stdin, partial(self._send_to_all, Kind.STDIN_END))

    def send_signal(self, number: int) -> None:
        """Signal the command. This is safe in a signal handler, as is `resize`."""
        self._requests.put((Kind.SIGNAL, NUMBER.pack(number)))

    def resize(self, rows: int, columns: int) -> None:
        self._requests.put((Kind.RESIZE, wire.TERMINAL_SIZE.pack(rows, columns)))

    def wait(self) -> dict[int, Result]:
        """Feed the sink until every rank has a result. Leaving early ends the command."""
        try:
            # In a call, since Python 3.13 can skip `finally` when a loop here is interrupted.
            self._follow()
        finally:
            self._close()
        if self._feeder.fault:
            raise VclustError(f"cannot read standard input: {self._feeder.fault}.")
        if all(result.outcome == SKIPPED for result in self.results.values()):
            raise VclustError(
                "the command has not run, as every VM is off or paused.",
                "`vclust vm start` and `vclust vm resume` bring one back.",
            )
        return {rank: self.results[rank] for rank in self._ranks}

    def cause_of(self, result: Result) -> Cause:
        """The cause of a result that is no success."""
        if result.outcome == LOST:
            return Cause.VM_LOST
        if self._is_job_ending:
            return Cause.JOB_ENDING
        return Cause.DEADLINE if result.outcome == TIMED_OUT else Cause.OTHER

    def _follow(self) -> None:
        if not self._has_started:
            self.start()
        with select.epoll() as poll:  # whose waits do not grow with the number of hosts
            self._read_results(poll)

    def _read_results(self, poll: "select.epoll") -> None:
        buffer = memoryview(bytearray(wire.CHUNK))
        hosts = {c.fileno(): (c, wire.Decoder(wire.MAX_REPLY)) for c in self._hosts}
        for fd in hosts:
            poll.register(fd, select.EPOLLIN)
        while len(self.results) < len(self._ranks):
            for fd in self._await_readable(poll):
                connection, decoder = hosts[fd]
                self._watchdog.hear(connection)
                if not (size := _receive(connection, buffer)):
                    poll.unregister(fd)
                    self._lose(self._hosts[connection], LOST_WITH_AGENT)
                for kind, rank, payload in decoder.feed(buffer[:size]):
                    self._on_frame(kind, rank, payload)

    def _request(self, ranks: Sequence[int]) -> bytes:
        return codec.encode(RunCommand(list(ranks), self._window, self._command, self.is_for_all))

    def _await_readable(self, poll: "select.epoll") -> list[int]:
        seconds = self._watchdog.interval
        if len(self._hosts) == 1 and not seconds:  # the read can do the waiting
            return [connection.fileno() for connection in self._hosts]
        if ready := poll.poll(seconds):
            return [fd for fd, _ in ready]
        for connection, result in self._watchdog.look(list(self._hosts)).items():
            self._lose(self._hosts[connection], result)
        return []

    def _lose(self, ranks: list[int], result: Result) -> None:
        for rank in ranks:
            self.results.setdefault(rank, result)
            self._feeder.drop(rank)

    def _on_frame(self, kind: Kind, rank: int, payload: Payload) -> None:
        if kind in wire.STREAMS:
            self._deliver(kind, rank, payload)
        elif kind is Kind.REFUSED:
            raise envelope.read(bytes(payload), envelope.Failure).error()
        elif kind is Kind.PING:
            self._send(kind, rank, b"")
        elif kind is Kind.NOTICE:
            self.on_notice(rank, bytes(payload).decode())
        elif kind is Kind.CREDIT:
            self._feeder.credit(rank, wire.number(payload))
        else:
            if kind is Kind.RESULT:
                ended = envelope.read(bytes(payload), CommandEnded)
                self.results[rank] = ended.result
                self._is_job_ending |= ended.is_job_ending
            self._feeder.drop(rank)

    def _deliver(self, kind: Kind, rank: int, payload: Payload) -> None:
        try:
            if kind not in self._broken:
                self._sink(rank, kind, payload)
        except BrokenPipeError:
            self._broken.add(kind)
            self._send_to_all(Kind.CLOSE, NUMBER.pack(kind))
        self._owed[rank] += len(payload)
        if self._owed[rank] >= self._window // 4:
            self._send(Kind.CREDIT, rank, NUMBER.pack(self._owed[rank]))
            self._owed[rank] = 0

    def _send(self, kind: Kind, rank: int, payload: Payload) -> None:
        header = wire.HEADER.pack(kind, rank, len(payload))
        with self._sending, ignored(OSError):  # `wait` finds out that the node agent is gone
            sent = self._socket_of[rank].sendmsg([header, payload])
            if sent < len(header) + len(payload):
                self._socket_of[rank].sendall((header + payload)[sent:])

    def _send_to_all(self, kind: Kind, payload: bytes = b"") -> None:
        for connection, ranks in self._hosts.items():
            with self._sending, ignored(OSError):
                connection.sendall(b"".join(wire.frame(kind, rank, payload) for rank in ranks))

    def _send_requests(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while request := self._requests.get():
            self._send_to_all(*request)

    def _close(self) -> None:
        for connection in self._hosts:
            with ignored(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._requests.put(None)
        self._feeder.stop()
        with self._sending:
            for connection in self._hosts:
                connection.close()


def _receive(connection: socket.socket, buffer: memoryview) -> int:
    try:
        return connection.recv_into(buffer)
    except ConnectionError:
        return 0
