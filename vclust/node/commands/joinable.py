"""What clients can join and leave again: a VM's serial console, a task or a service."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial

from ...guest import wire
from ...guest.command import EXITED, Result
from ...guest.wire import NUMBER, Kind, Payload
from ...vm.console import Console
from .channel import Channel

ESCAPE = b"\x1d"  # Ctrl-]
LEFT = Result(EXITED, 0)  # for a client that leaves
LINGER_SECONDS = 2  # for the answer to input that has ended
WINDOW = 1 << 20
_CONSOLE_BACKLOG = 2048


class Joinable(ABC):
    """Something that runs by itself. A client that joins it first gets its latest output."""

    def __init__(self, has_terminal: bool, backlog_limit: int) -> None:
        self._backlog: deque[tuple[Kind, bytearray]] = deque()
        self._backlog_size, self._backlog_limit = 0, backlog_limit
        self._visitors: list[_Visitor] = []
        self.has_terminal = has_terminal
        self.room = WINDOW  # for input

    @abstractmethod
    def tell(self, kind: Kind, payload: Payload = b"") -> None:
        """Give it a frame. STDIN must fit in `room`."""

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

    def show(self, kind: Kind, data: Payload) -> None:
        for visitor in self._visitors:
            visitor.show(kind, data)
        backlog, data = self._backlog, data[-self._backlog_limit :]
        if not backlog or backlog[-1][0] is not kind:
            backlog.append((kind, bytearray()))
        backlog[-1][1].extend(data)
        self._backlog_size += len(data)
        while (excess := self._backlog_size - self._backlog_limit) > 0 or len(backlog) > 1024:
            cut = min(excess, len(backlog[0][1])) if excess > 0 else len(backlog[0][1])
            del backlog[0][1][:cut]
            self._backlog_size -= cut
            if not backlog[0][1]:
                backlog.popleft()

    def end(self, result: Result) -> None:
        for visitor in self._visitors:
            visitor.channel.finish(result)


class SerialConsole(Joinable):
    def __init__(self, console: Console, type_in: Callable[[bytes], None]) -> None:
        super().__init__(True, _CONSOLE_BACKLOG)
        self._type_in = type_in
        console.listeners.add(partial(self.show, Kind.STDOUT))

    def tell(self, kind: Kind, payload: Payload = b"") -> None:
        if kind is Kind.STDIN:
            self._type_in(bytes(payload))


class _Visitor:
    """An attached client. If it reads too slowly it misses output, and holds nothing up."""

    def __init__(self, host: Joinable, channel: Channel) -> None:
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
