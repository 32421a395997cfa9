"""A command that no client holds: a task or a service. Clients may join it, and leave again."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable

from ...guest import wire
from ...guest.command import MARK, Command, Result
from ...guest.wire import NUMBER, Kind, Payload
from ..rank import Rank
from .channel import Channel
from .console_tap import ESCAPE, LEFT, LINGER_SECONDS

BACKLOG = 64 << 10
WINDOW = 1 << 20


def marked(command: Command) -> Command:
    return command._replace(env=command.env | {MARK: os.urandom(8).hex()})


class BackgroundCommand:
    """A command without a client. `on_output` returns what attached clients see of it."""

    def __init__(
        self,
        rank: Rank,
        name: str,
        command: Command,
        on_output: Callable[[Kind, Payload], Payload],
        on_end: Callable[[Result], None],
    ) -> None:
        self._rank = rank
        self._name = name
        self._on_output = on_output
        self._on_end = on_end
        self._channel = Channel(self, 0, rank.adapt(marked(command)), WINDOW, self._end)
        self._owed = self._backlog_size = 0
        self._backlog: deque[tuple[Kind, bytearray]] = deque()
        self._visitors: list[_Visitor] = []
        self.has_terminal = bool(command.terminal)
        self.room = WINDOW  # for input
        self.on_room: Callable[[], None] = self.take_typing

    @property
    def has_begun(self) -> bool:
        return self._channel.has_begun

    def start(self) -> None:
        self._rank.joinable[self._name] = self
        self._rank.open(self._channel)

    def stop(self, grace: float, number: int = signal.SIGTERM) -> None:
        self._channel.stop(grace, number)

    def tell(self, kind: Kind, payload: Payload = b"") -> None:
        """Send a frame to the command. STDIN must fit in `room`."""
        if kind is Kind.STDIN:
            self.room -= len(payload)
        self._channel.from_client(kind, payload)

    def admit(self, channel: Channel) -> None:
        if not channel.finished:
            self._visitors.append(visitor := _Visitor(self, channel))
            for kind, data in self._backlog:
                visitor.show(kind, memoryview(data))
            if self.has_terminal and channel.command.terminal:
                self.tell(Kind.RESIZE, wire.TERMINAL_SIZE.pack(*channel.command.terminal))
            channel.attach(visitor, 0, 0)

    def take_typing(self) -> None:
        for visitor in self._visitors:
            visitor.pass_on()
        self._visitors = [it for it in self._visitors if not it.channel.finished or it.typed]

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.CREDIT:
            self.room += wire.number(payload)
            self.on_room()
        elif kind in wire.STREAMS:
            self._show(kind, self._on_output(kind, payload))
            self._owed += len(payload)
            if self._owed >= WINDOW // 4:
                owed, self._owed = self._owed, 0
                self._channel.from_client(Kind.CREDIT, NUMBER.pack(owed))

    def _show(self, kind: Kind, data: Payload) -> None:
        for visitor in self._visitors:
            visitor.show(kind, data)
        backlog, data = self._backlog, data[-BACKLOG:]
        if not backlog or backlog[-1][0] is not kind:
            backlog.append((kind, bytearray()))
        backlog[-1][1].extend(data)
        self._backlog_size += len(data)
        while (excess := self._backlog_size - BACKLOG) > 0 or len(backlog) > 1024:
            cut = min(excess, len(backlog[0][1])) if excess > 0 else len(backlog[0][1])
            del backlog[0][1][:cut]
            self._backlog_size -= cut
            if not backlog[0][1]:
                backlog.popleft()

    def _end(self, result: Result) -> None:
        if self._rank.joinable.get(self._name) is self:
            del self._rank.joinable[self._name]
        for visitor in self._visitors:
            visitor.channel.finish(result)
        self._on_end(result)


class _Visitor:
    """An attached client. If it reads too slowly it misses output, and holds nothing up."""

    def __init__(self, host: BackgroundCommand, channel: Channel) -> None:
        self._host = host
        self.channel = channel
        self.typed = bytearray()

    def show(self, kind: Kind, data: Payload) -> None:
        if not self.channel.finished and (data := data[: self.channel.room]):
            self.channel.from_guest(kind, data)

    def pass_on(self) -> None:
        if data := bytes(self.typed[: self._host.room]):
            del self.typed[: len(data)]
            self._host.tell(Kind.STDIN, data)
            self.channel.from_guest(Kind.CREDIT, NUMBER.pack(len(data)))

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind in (Kind.SIGNAL, Kind.CLOSE, Kind.ABORT, Kind.STOP):
            self.channel.finish(LEFT)
        elif not self._host.has_terminal:
            return
        elif kind is Kind.STDIN:
            typed, leaves, _ = bytes(payload).partition(ESCAPE)
            self.typed += typed
            if leaves:
                self.channel.finish(LEFT)
        elif kind is Kind.RESIZE:
            self._host.tell(kind, payload)
        elif kind is Kind.STDIN_END:
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self.channel.finish, LEFT)
        self._host.take_typing()
