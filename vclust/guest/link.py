"""Frames over a non-blocking descriptor."""

import _socket
import fcntl
import os
import stat
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .loop import Reactor
from .wire import CHUNK, HEADER, MAX_WINDOW, Decoder, Kind, Payload, ProtocolError

BULK = 64 << 10  # what a pipe holds by default
_SMALL = 16 << 10
# All links of a process run on one thread (the switch uses only `Outbox`),
# and a frame is valid only during its callback.
_inbox = memoryview(bytearray(CHUNK + HEADER.size))
_PAGE = 4096
_later_pages = [_inbox[start : start + _PAGE] for start in range(_PAGE, CHUNK, _PAGE)]


def widen(fd: int) -> None:
    """Let a pipe or a socket hold several chunks, where the system allows it.

    Bulk data then takes fewer wake-ups and no second copy. A user's quota of pipe pages is small,
    so pipes are widened only once they carry bulk data.
    """
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(fd).st_mode):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 1 << 20)
            return
        connection = _socket.socket(fileno=fd)
        try:
            connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, MAX_WINDOW)
        finally:
            connection.detach()


def read_ready(fd: int, size: int) -> bytes | None:
    """What a non-blocking descriptor has: None if nothing yet, and empty at its end or an error."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _fill_inbox(fd: int) -> int:
    """Read into the inbox. A virtio port fills one page of each buffer, so bulk data gets many."""
    if (size := os.readv(fd, [_inbox])) == _PAGE:
        with suppress(OSError):  # the next read meets it again
            size += os.readv(fd, _later_pages)
    return size


class Outbox:
    """Writes at once what a descriptor takes, and keeps the rest until it takes more.

    `on_progress` is told how many bytes have left. Once the reader is gone, `broken` is set and
    bytes are dropped.
    """

    def __init__(
        self, reactor: Reactor, fd: int, on_progress: Callable[[int], None] = lambda _: None
    ) -> None:
        self._reactor = reactor
        self._fd = fd
        self._on_progress = on_progress
        self._queue: deque[bytearray] = deque()
        self.pending = 0
        self.broken = False

    def write(self, *parts: Payload) -> None:
        if self.broken:
            return
        written = skip = 0 if self._queue else self._attempt(*parts)
        for part in parts:
            if skip < len(part) and not self.broken:
                self._keep(memoryview(part)[skip:])
            skip = max(0, skip - len(part))
        if written:
            self._on_progress(written)

    def discard(self) -> None:
        if self._queue:
            self._reactor.remove_writer(self._fd)
        self._queue.clear()
        self.pending = 0

    def shut(self) -> None:
        """Drop what waits, and all that is written from now on. The descriptor stays open."""
        self.broken = True
        self.discard()

    def _keep(self, data: memoryview) -> None:
        if not self._queue:
            self._reactor.add_writer(self._fd, self._flush)
        if self._queue and len(self._queue[-1]) < _SMALL:
            self._queue[-1] += data
        else:
            self._queue.append(bytearray(data))
        self.pending += len(data)

    def _flush(self) -> None:
        total = 0
        while self._queue and (written := self._attempt(self._queue[0])):
            total += written
            self.pending -= written
            del self._queue[0][:written]
            if self._queue[0]:
                break
            self._queue.popleft()
        if not self._queue:
            self._reactor.remove_writer(self._fd)
        self._on_progress(total)

    def _attempt(self, *parts: Payload | bytearray) -> int:
        try:
            return os.writev(self._fd, parts)
        except BlockingIOError:
            return 0
        except OSError:
            self.shut()
            return 0


class Link:
    """One end of a connection. It owns its descriptor.

    `on_end` is called once if the peer leaves (with None) or breaks the protocol (with the fault).
    """

    def __init__(
        self,
        reactor: Reactor,
        fd: int,
        decoder: Decoder,
        on_frame: Callable[[Kind, int, Payload], None],
        on_end: Callable[[ProtocolError | None], None],
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._reactor = reactor
        self._fd = fd
        self._on_frame = on_frame
        self._on_end = on_end
        self.decoder = decoder
        self.outbox = Outbox(reactor, fd, on_progress)
        self.closed = False
        os.set_blocking(fd, False)
        widen(fd)
        reactor.add_reader(fd, self.receive)

    def send(self, kind: Kind, channel: int = 0, payload: Payload = b"") -> None:
        self.outbox.write(HEADER.pack(kind, channel, len(payload)), payload)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.outbox.shut()
            self._reactor.remove_reader(self._fd)
            os.close(self._fd)

    def receive(self) -> bool:
        """Handle what has arrived, and say whether there may be more."""
        if self.closed:
            return False
        try:
            size = _fill_inbox(self._fd)
        except BlockingIOError:
            return False
        except OSError:
            size = 0
        fault = None
        try:
            for kind, channel, payload in self.decoder.feed(_inbox[:size]):
                self._on_frame(kind, channel, payload)
                if self.closed:
                    return False
        except ProtocolError as error:
            fault = error
        if fault or not size:
            self.close()
            self._on_end(fault)
        return not self.closed
