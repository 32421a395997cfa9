"""Runs a short command in a rank for the node agent."""

import asyncio

from ...guest import wire
from ...guest.command import Command, Result
from ...guest.wire import NUMBER, Kind, Payload
from ..commands.channel import Channel
from ..commands.joinable import WINDOW
from ..rank import Rank

_KEPT_OUTPUT = 4096


class _Client:
    def __init__(self, rank: Rank, command: Command, data: bytes) -> None:
        self._unsent = memoryview(data)
        self._room = WINDOW
        self.output = b""
        self.ended = asyncio.Event()
        command = rank.adapt(command._replace(has_input=bool(data), is_merged=True))
        self.channel = Channel(self, 0, command, WINDOW, lambda _: self.ended.set())
        rank.open(self.channel)
        self._feed()

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.CREDIT:
            self._room += wire.number(payload)
            self._feed()
        elif kind in wire.STREAMS:
            self.output = (self.output + payload)[-_KEPT_OUTPUT:]
            self.channel.from_client(Kind.CREDIT, NUMBER.pack(len(payload)))

    def _feed(self) -> None:
        while piece := self._unsent[: min(self._room, wire.CHUNK)]:
            self._unsent, self._room = self._unsent[len(piece) :], self._room - len(piece)
            self.channel.from_client(Kind.STDIN, piece)
            if not self._unsent:
                self.channel.from_client(Kind.STDIN_END, b"")


async def run_inside(rank: Rank, command: Command, data: bytes = b"") -> tuple[Result, str]:
    """Run it with that input. Return how it ended, and the end of its output."""
    client = _Client(rank, command, data)
    try:
        await client.ended.wait()
    finally:
        client.channel.stop(0)
    assert client.channel.result
    return client.channel.result, client.output.decode(errors="replace").strip()
