"""Joins a client to a VM's serial console, in the place of a command."""

import asyncio
from collections.abc import Callable

from ...guest.command import EXITED, Result
from ...guest.wire import NUMBER, Kind, Payload
from ...vm.console import Console
from .channel import Channel

ESCAPE = b"\x1d"  # Ctrl-]
LEFT = Result(EXITED, 0)  # for a client that leaves
LINGER_SECONDS = 2  # for the answer to input that has ended
_REPLAYED = 2048


class ConsoleTap:
    """A client of a console. If it reads too slowly it misses output, and holds nothing up."""

    def __init__(
        self, channel: Channel, console: Console, type_in: Callable[[bytes], None]
    ) -> None:
        self.channel = channel
        self._console = console
        self._type_in = type_in
        console.listeners.add(self._hear)
        self._hear(console.tail[-_REPLAYED:])
        channel.attach(self, 0, 0)

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.STDIN:
            typed, leaves, _ = bytes(payload).partition(ESCAPE)
            self._type_in(typed)
            self.channel.from_guest(Kind.CREDIT, NUMBER.pack(len(payload)))
            if leaves:
                self.end(LEFT)
        elif kind is Kind.STDIN_END:
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self.end, LEFT)
        elif kind in (Kind.SIGNAL, Kind.CLOSE, Kind.ABORT):
            self.end(LEFT)

    def end(self, result: Result) -> None:
        self._console.listeners.discard(self._hear)
        self.channel.finish(result)

    def _hear(self, data: bytes) -> None:
        if data := data[: self.channel.room]:
            self.channel.from_guest(Kind.STDOUT, data)
