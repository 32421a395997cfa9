"""A command that no client holds: a task or a service. Clients may join it, and leave again."""

import os
import signal
from collections.abc import Callable

from ...guest import wire
from ...guest.command import MARK, Command, Result
from ...guest.wire import NUMBER, Kind, Payload
from ..rank import Rank
from .channel import Channel
from .joinable import WINDOW, Joinable

BACKLOG = 64 << 10


def new_key() -> str:
    return os.urandom(8).hex()


def marked(command: Command, key: str) -> Command:
    return command._replace(env=command.env | {MARK: key})


class BackgroundCommand(Joinable):
    """A `marked` command without a client. `on_output` returns what attached clients see of it.

    If a restored guest has a command with its key, `start` takes that up.
    """

    def __init__(
        self,
        rank: Rank,
        name: str,
        command: Command,
        on_output: Callable[[Kind, Payload], Payload],
        on_end: Callable[[Result], None],
    ) -> None:
        super().__init__(bool(command.terminal), BACKLOG)
        self._rank = rank
        self._name = name
        self._on_output = on_output
        self._on_end = on_end
        self._channel = Channel(self, 0, rank.adapt(command), WINDOW, self.end)
        self._owed = 0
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
        if kind is Kind.STDIN:
            self.room -= len(payload)
        self._channel.from_client(kind, payload)

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.CREDIT:
            self.room += wire.number(payload)
            self.on_room()
        elif kind in wire.STREAMS:
            self.show(kind, self._on_output(kind, payload))
            self._owed += len(payload)
            if self._owed >= WINDOW // 4:
                owed, self._owed = self._owed, 0
                self._channel.from_client(Kind.CREDIT, NUMBER.pack(owed))

    def end(self, result: Result) -> None:
        if self._rank.joinable.get(self._name) is self:
            del self._rank.joinable[self._name]
        super().end(result)
        self._on_end(result)
