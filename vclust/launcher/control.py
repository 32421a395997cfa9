"""The launcher's socket, where clients cancel the job or follow its start."""

import errno
import socket
import threading
import time
from collections.abc import Callable

from ..system import sockets
from ..system.debug_log import ignored

_REQUEST_SECONDS = 2
_RETRY_SECONDS = 0.5


class ControlServer:
    def __init__(self, listener: socket.socket, on_cancel: Callable[[], None]) -> None:
        self._listener = listener
        self._on_cancel = on_cancel
        self._lock = threading.Lock()
        self._followers: list[socket.socket] = []
        self._history: list[bytes] = []
        self._progress = b""
        self._started = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def tell(self, event: str, text: str | None = None) -> None:
        """Followers are let go at `ready`. A late one gets the notices that it has missed."""
        message = sockets.line(event=event, text=text)
        with self._lock:
            if event == "progress":
                self._progress = message
            elif not self._started:
                self._history.append(message)
            self._started |= event == "ready"
            self._send(self._followers, message)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for follower in self._followers:
            follower.close()

    def _send(self, followers: list[socket.socket], message: bytes) -> None:
        for follower in list(followers):
            with ignored(OSError):
                follower.sendall(message)
                if not self._started:
                    continue
            self._followers.remove(follower)
            follower.close()

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()[0]
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    return
                time.sleep(_RETRY_SECONDS)  # the job must stay open to `cancel`
                continue
            connection.settimeout(_REQUEST_SECONDS)
            request = None
            with ignored(OSError, ValueError), connection.makefile("rb") as stream:
                request = next(sockets.messages(stream), {}).get("request")
            if request == "follow":
                connection.setblocking(False)  # one that does not read is dropped
                with self._lock:
                    self._followers.append(connection)
                    self._send([connection], b"".join([self._progress, *self._history]))
                continue
            connection.close()
            if request == "cancel":
                self._on_cancel()
