"""JSON messages, one a line, over a descriptor in an asyncio loop."""

import asyncio
import json
import os
from collections.abc import Callable

from ..guest.link import Outbox
from ..guest.wire import to_json
from .sockets import Message

_decode = json.JSONDecoder().raw_decode


class LineLink:
    """It owns its descriptor. Both ends are the user's own processes."""

    def __init__(self, fd: int, on_message: Callable[[Message], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._fd = fd
        self._on_message = on_message
        self._unfinished: list[bytes] = []
        self._moved = asyncio.Event()
        self._outbox = Outbox(self._loop, fd, lambda _: self._moved.set())
        self.closed = asyncio.Event()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._receive)

    def send(self, message: Message) -> None:
        self._outbox.write(f"{to_json(message)}\n".encode())

    async def drain(self) -> None:
        while self._outbox.pending:
            self._moved.clear()
            await self._moved.wait()

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._outbox.broken = True
            self._outbox.discard()
            self._moved.set()
            self._loop.remove_reader(self._fd)
            os.close(self._fd)

    def _receive(self) -> None:
        try:
            data = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        *lines, rest = data.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished.clear()
        if rest:
            self._unfinished.append(rest)
        for line in lines:
            if not self.closed.is_set():
                self._on_message(_decode(line.decode())[0])
