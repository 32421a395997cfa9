"""Many TCP connections and UDP flows over one byte stream. Both the host and the guest run this.

Each has a channel, which the host opens. A TCP channel has a window in each direction, so a slow
connection holds up no other. Neither side trusts the other to keep to it.
"""

import _socket
import errno
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from ..link import Outbox, read_ready
from ..loop import Reactor
from ..wire import CHUNK, HEADER, NUMBER, Payload, ProtocolError, number

WINDOW = 512 << 10
MAX_DATAGRAM = 1 << 16
_FULL = 1 << 20  # with this much unsent, no socket is read
_MAX_UNSENT = 16 << 20


class Op(IntEnum):
    OPEN_TCP = 1  # NUMBER: the port
    OPEN_UDP = 2
    OPENED = 3  # something in the guest has taken the connection
    DATA = 4  # of UDP, one datagram
    CREDIT = 5  # NUMBER
    END = 6  # no more data in this direction
    RESET = 7  # NUMBER: an errno. The channel is gone


class Channel:
    """One connection or flow."""

    def __init__(self, multiplexer: "Multiplexer", key: int) -> None:
        self._multiplexer = multiplexer
        self._reactor = multiplexer.reactor
        self._key = key
        multiplexer.channels[key] = self

    def receive(self, op: Op, payload: bytes) -> None:
        raise ProtocolError(f"a {op.name} frame is out of turn")

    def on_reset(self, code: int) -> None:
        """The other side has dropped it. The code is 0 if all of that side has gone."""
        self.close()

    def reset(self, code: int) -> None:
        self._send(Op.RESET, NUMBER.pack(code))
        self.close()

    def close(self) -> None:
        if self._multiplexer.channels.get(self._key) is self:
            del self._multiplexer.channels[self._key]

    def _send(self, op: Op, payload: Payload = b"") -> None:
        self._multiplexer.send(op, self._key, payload)


class Multiplexer:
    """One end of the byte stream. `on_end` is called once, when that ends or is malformed."""

    def __init__(
        self,
        reactor: Reactor,
        source: int,
        target: int,
        on_end: Callable[[ProtocolError | None], None],
        on_open: Callable[[Op, int, int], None] | None = None,
    ) -> None:
        self.reactor = reactor
        self.channels: dict[int, Channel] = {}
        self.stalled: list[Callable[[], None]] = []  # called when it is no longer full
        self._source = source
        self._on_end = on_end
        self._on_open = on_open
        self._unread = bytearray()
        self._outbox = Outbox(reactor, target, self._on_sent)
        self._has_ended = False
        for fd in (source, target):
            os.set_blocking(fd, False)
        reactor.add_reader(source, self._receive)

    @property
    def is_full(self) -> bool:
        return self._outbox.pending >= _FULL

    def send(self, op: Op, key: int, payload: Payload = b"") -> None:
        self._outbox.write(HEADER.pack(op, key, len(payload)), payload)

    def end(self, fault: ProtocolError | None = None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._outbox.shut()
            self.reactor.remove_reader(self._source)
            for channel in list(self.channels.values()):
                channel.on_reset(0)
            self._on_end(fault)

    def _on_sent(self, count: int) -> None:
        if self.stalled and not self.is_full:
            stalled, self.stalled = self.stalled, []
            for resume in stalled:
                resume()

    def _receive(self) -> None:
        if (data := read_ready(self._source, CHUNK)) is None:
            return
        self._unread += data
        try:
            self._take_frames()
        except ProtocolError as fault:
            self.end(fault)
        if not data:
            self.end()

    def _take_frames(self) -> None:
        while len(self._unread) >= HEADER.size:
            code, key, size = HEADER.unpack_from(self._unread)
            if size > CHUNK or not Op.OPEN_TCP <= code <= Op.RESET:
                raise ProtocolError("a frame is malformed")
            if self._outbox.pending > _MAX_UNSENT:
                raise ProtocolError("it writes and never reads")
            if len(self._unread) < (end := HEADER.size + size):
                return
            payload = bytes(self._unread[HEADER.size : end])
            del self._unread[:end]
            self._dispatch(Op(code), key, payload)

    def _dispatch(self, op: Op, key: int, payload: bytes) -> None:
        if op in (Op.OPEN_TCP, Op.OPEN_UDP) and self._on_open:
            self._on_open(op, key, number(payload))
        elif op is Op.RESET and key in self.channels:
            code = number(payload)
            self.channels.pop(key).on_reset(code)
        elif key in self.channels:  # else it has just been closed
            self.channels[key].receive(op, payload)


class Stream(Channel):
    """A TCP connection. Its peer sees an end only where there was one, and else a reset."""

    def __init__(self, multiplexer: Multiplexer, key: int, peer: _socket.socket) -> None:
        super().__init__(multiplexer, key)
        self._peer, self._fd = peer, peer.fileno()
        self._outbox = Outbox(self._reactor, self._fd, self._on_written)
        self._credit = WINDOW
        self._unacknowledged = 0
        self._is_reading = self._is_read = False
        self._is_ending = self._is_written = self._is_dropped = self._is_closed = False
        peer.setblocking(False)
        peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        set_abortive(peer, True)

    def start(self) -> None:
        """Begin to read the socket, or go on."""
        self._watch(bool(self._credit or self._is_dropped) and not self._is_read)

    def receive(self, op: Op, payload: bytes) -> None:
        if op is Op.DATA and not self._is_ending and self._unacknowledged + len(payload) <= WINDOW:
            self._unacknowledged += len(payload)
            self._outbox.write(payload)
            self._on_written(0)
        elif op is Op.CREDIT and self._credit + number(payload) <= WINDOW:
            self._credit += number(payload)
            self.start()
        elif op is Op.END:
            self._is_ending = True
            self._on_written(0)
        else:
            raise ProtocolError(f"a {op.name} frame is out of turn or past its window")

    def on_reset(self, code: int) -> None:
        """What has arrived is still delivered, since it may say what went wrong."""
        self._is_dropped = True
        self.start()
        self._on_written(0)

    def close(self) -> None:
        if not self._is_closed:
            self._watch(False)
            self._is_closed = True
            self._outbox.discard()
            self._peer.close()
            super().close()

    def _watch(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and not self._is_closed:
            self._is_reading = is_reading
            if is_reading:
                self._reactor.add_reader(self._fd, self._read)
            else:
                self._reactor.remove_reader(self._fd)

    def _read(self) -> None:
        if self._multiplexer.is_full and not self._is_dropped:
            self._watch(False)
            self._multiplexer.stalled.append(self.start)
            return
        try:
            data = self._peer.recv(CHUNK if self._is_dropped else min(self._credit, CHUNK))
        except BlockingIOError:
            return
        except OSError:
            self.reset(errno.ECONNRESET)
            return
        self._is_read = not data
        if data and not self._is_dropped:
            self._credit -= len(data)
            self._send(Op.DATA, data)
        elif not data and not self._outbox.broken:  # a write takes the news of a reset from reads
            self._send(Op.END)
        self.start()
        self._on_written(0)

    def _on_written(self, count: int) -> None:
        if self._is_closed:
            return
        if (owed := self._unacknowledged - self._outbox.pending) >= WINDOW // 4:
            self._unacknowledged -= owed
            self._send(Op.CREDIT, NUMBER.pack(owed))
        if self._outbox.pending:
            return
        if self._is_ending and not self._is_written:
            self._is_written = True
            set_abortive(self._peer, False)
            with suppress(OSError):
                self._peer.shutdown(_socket.SHUT_WR)
        if self._is_read and self._outbox.broken:
            self.reset(errno.EPIPE)
        elif self._is_dropped or (self._is_read and self._is_written):
            self.close()


def set_abortive(peer: _socket.socket, is_abortive: bool) -> None:
    """Choose whether closing the socket, also by this process's death, resets its connection."""
    peer.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, struct.pack("ii", is_abortive, 0))
