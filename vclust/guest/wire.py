"""The framed protocol that clients, node agents and guest agents share.

A frame is a kind (1 byte), a channel (4), a length (4) and a payload. Each command has a channel
with a window in each direction: a sender may have that many stream bytes unacknowledged, and
CREDIT acknowledges them. So nobody ever has to stop reading a connection, and one slow command
holds up no other.
"""

import json
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

VERSION = 1
# What a guest agent knows within that version. Those of level 2 lack PING, HOLD, RESUME and CLOCK.
LEVEL = 3
HEADER = struct.Struct("!BII")
NUMBER = struct.Struct("!I")
TERMINAL_SIZE = struct.Struct("!HH")

CHUNK = 256 << 10
MAX_WINDOW = 2 << 20
MAX_REQUEST = 16 << 20
MAX_REPLY = 64 << 10
NONCE_SIZE = 16

Payload = bytes | memoryview


class Kind(IntEnum):
    """What a frame carries. The numbers are part of the protocol."""

    # About the whole connection, on channel 0.
    HELLO = 1  # JSON: the guest agent's version and level
    CONFIGURE = 2  # JSON: a Machine
    CONFIGURED = 3  # JSON: an error, or null, and its code
    SHUTDOWN = 4  # end every process
    STOPPED = 5  # every process has ended
    RUN = 6  # JSON, from a client to a node agent: a command and its ranks
    REFUSED = 7  # JSON, to a client: why
    LEAVING = 8  # the guest is about to reboot or power off
    PING = 12  # echoed by the guest agent, and by a client once it has dealt with all before it
    HOLD = 13  # echoed: from then on, each running command sends nothing until its RESUME
    CLOCK = 14  # JSON: the time that a VM's clock is to show, and any new random seed
    SYNC = 0xF5  # a nonce, echoed: finds the start of a frame again after a reboot
    # Towards a command.
    START = 16  # JSON: window, command; is_same_caller, in place of the last caller_env again
    STDIN = 17
    SIGNAL = 18  # NUMBER
    RESIZE = 19  # TERMINAL_SIZE: rows, columns
    CLOSE = 20  # NUMBER: STDOUT or STDERR has lost its reader
    ABORT = 21  # the client is gone
    STOP = 22  # JSON: a signal for all that it has started, and the seconds until KILL
    RESUME = 23  # NUMBER: the window of a new client, or 0 if it has the same one
    # From a command.
    STDOUT = 32
    STDERR = 33
    RESULT = 34  # JSON: a Result, the last frame of its channel
    NOTICE = 35  # text from the node agent, for the client's user
    # Both ways.
    CREDIT = 48  # NUMBER
    STDIN_END = 49  # no more will be sent, or no more is wanted


STREAMS = frozenset({Kind.STDIN, Kind.STDOUT, Kind.STDERR})
SYNC_HEADER = HEADER.pack(Kind.SYNC, int.from_bytes(b"vcl\xff"), NONCE_SIZE)
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_KINDS = {int(kind): kind for kind in Kind}


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


def frame(kind: Kind, channel: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, channel, len(payload)) + payload


def encode(value: object) -> bytes:
    return to_json(value).encode()


def decode(payload: Payload) -> dict[str, Any]:
    try:
        value = json.loads(bytes(payload))
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None
    if not isinstance(value, dict):
        raise ProtocolError("a message is not a JSON object")
    return value


def number(payload: Payload) -> int:
    if len(payload) != NUMBER.size:
        raise ProtocolError("a number has the wrong length")
    return int.from_bytes(payload)


class Decoder:
    """Turns bytes, cut anywhere, into frames.

    A stream frame comes out in as many pieces as it arrived in, each a view of the input, so
    that bulk data is never copied. Other frames come out whole, and may be `limit` bytes long.
    With a `marker`, all input before its first appearance is dropped.
    """

    def __init__(self, limit: int, marker: bytes = b"") -> None:
        self._limit = limit
        self._marker = marker
        self._held = bytearray()
        self._open: tuple[Kind, int] | None = None
        self._left = 0

    def feed(self, data: memoryview) -> Iterator[tuple[Kind, int, Payload]]:
        if self._marker:
            data = self._skip_to_marker(data)
        while data:
            if self._open is None:
                wanted = HEADER.size - len(self._held)
                self._held += data[:wanted]
                data = data[wanted:]
                if len(self._held) < HEADER.size:
                    return
                self._open = self._begin()
            kind, channel = self._open
            piece, data = data[: self._left], data[self._left :]
            self._left -= len(piece)
            if not self._left:
                self._open = None
            if kind in STREAMS:
                if piece:
                    yield kind, channel, piece
                continue
            self._held += piece
            if not self._left:
                payload = bytes(self._held)
                self._held.clear()
                yield kind, channel, payload

    def _begin(self) -> tuple[Kind, int]:
        code, channel, self._left = HEADER.unpack(self._held)
        self._held.clear()
        kind = _KINDS.get(code)
        if kind is None:
            raise ProtocolError(f"unknown frame kind {code}")
        if self._left > (MAX_WINDOW if kind in STREAMS else self._limit):
            raise ProtocolError(f"a {kind.name} frame of {self._left} bytes is too long")
        return kind, channel

    def _skip_to_marker(self, data: memoryview) -> memoryview:
        seen = bytes(self._held) + data
        start = seen.find(self._marker)
        if start < 0:
            self._held[:] = seen[-len(self._marker) :]
            return memoryview(b"")
        self._held.clear()
        self._marker = b""
        return memoryview(seen)[start:]
