"""Copies a client's standard input to the ranks of a command, as fast as the slowest takes it."""

import errno
import os
import select
import signal
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterable

from ...guest import wire
from ...guest.link import BULK, widen
from ...guest.wire import Payload

# A running process is not told when its shell brings it to the foreground.
_FOREGROUND_CHECK_SECONDS = 0.2


class Feeder:
    def __init__(
        self, ranks: Iterable[int], window: int, send: Callable[[int, Payload], None]
    ) -> None:
        self._send = send
        self._credit = dict.fromkeys(ranks, window)  # of the ranks that want input
        self._credited = threading.Condition()
        self._stop: socket.socket | None = None
        self.fault = ""

    def start(self, stdin: int | None, on_end: Callable[[], None]) -> None:
        if stdin is None:
            on_end()
            return
        self._stopped, self._stop = socket.socketpair()
        threading.Thread(target=self._run, args=(stdin, on_end), daemon=True).start()

    def credit(self, rank: int, size: int) -> None:
        with self._credited:
            if rank in self._credit:
                self._credit[rank] += size
            self._credited.notify()

    def drop(self, rank: int) -> None:
        """Stop feeding a rank that wants no more input."""
        with self._credited:
            self._credit.pop(rank, None)
            self._credited.notify()

    def stop(self) -> None:
        if self._stop:
            self._stop.shutdown(socket.SHUT_RDWR)  # a fork may have a copy
            self._stop.close()
        with self._credited:
            self._credit.clear()
            self._credited.notify()

    def _run(self, stdin: int, on_end: Callable[[], None]) -> None:
        # With SIGTTIN blocked, reading the terminal from the background fails, and stops nothing.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._copy(stdin)
        except OSError as error:
            if not _is_unreadable(stdin, error):
                self.fault = error.strerror or str(error)
        self._stopped.close()
        on_end()

    def _copy(self, stdin: int) -> None:
        poll, buffer = select.poll(), memoryview(bytearray(wire.CHUNK))
        is_terminal = os.isatty(stdin)
        for fd in (stdin, self._stopped.fileno()):
            poll.register(fd, select.POLLIN)
        while True:
            with self._credited:
                self._credited.wait_for(lambda: all(self._credit.values()))
                room = min(self._credit.values(), default=0)
            if not room or self._stopped.fileno() in dict(poll.poll()):
                return
            was_in_background = is_terminal and _is_in_background(stdin)
            try:
                size = os.readv(stdin, [buffer[:room]])
            except BlockingIOError:
                continue
            except OSError as error:
                if error.errno != errno.EIO or not (was_in_background or _is_in_background(stdin)):
                    raise
                time.sleep(_FOREGROUND_CHECK_SECONDS)
                continue
            if not size:
                return
            if size == BULK:
                widen(stdin)
            with self._credited:
                ranks = list(self._credit)
                for rank in ranks:
                    self._credit[rank] -= size
            for rank in ranks:
                self._send(rank, buffer[:size])


def _is_in_background(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) not in (0, os.getpgrp())
    except OSError:  # only a process's controlling terminal has a background
        return False


def _is_unreadable(fd: int, error: OSError) -> bool:
    """Whether the input was never meant to be read: nohup's, or a hung-up terminal."""
    return error.errno == errno.EBADF or stat.S_ISCHR(os.fstat(fd).st_mode)
