"""What a carrier and its parent tell each other, on one socket. Each connection has a number."""

import asyncio
import struct
from collections.abc import AsyncIterator
from enum import IntEnum, auto

from msgspec import Struct

from ...system.debug_log import ignored

_HEADER = struct.Struct("!BII")


class Kind(IntEnum):
    OPEN = auto()  # a `Destination`. One of the next three answers it
    OPENED = auto()
    REFUSED = auto()  # nothing listens there, in words
    FAILED = auto()  # any other cause, in words
    DATA = auto()
    CLOSE = auto()


class Destination(Struct):
    address: str
    port: int
    greeting: bytes


def send(writer: asyncio.StreamWriter, kind: Kind, number: int, payload: bytes = b"") -> None:
    """This never waits. The RPC's calls, and commands' windows, bound what is on its way."""
    if not writer.is_closing():
        writer.write(_HEADER.pack(kind, number, len(payload)) + payload)


async def received(reader: asyncio.StreamReader) -> AsyncIterator[tuple[Kind, int, bytes]]:
    """Each packet, until the stream ends or breaks."""
    with ignored(OSError, EOFError):
        while True:
            kind, number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            yield Kind(kind), number, await reader.readexactly(size)
