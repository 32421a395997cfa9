"""Where the debug log goes: to stderr, or to a file that may be on storage that stalls."""

import logging
import queue
import threading
from contextlib import suppress
from logging.handlers import QueueHandler, RotatingFileHandler
from pathlib import Path

from .debug_log import LOGGER

_FORMAT = "%(asctime)s %(module)s:%(lineno)d %(message)s"
_MAX_BYTES = 1 << 20  # in each of two files
_MAX_WAITING = 10_000
_FLUSH_SECONDS = 1


def log_to(handler: logging.Handler) -> None:
    logging.raiseExceptions = False  # a line that cannot be written is dropped
    handler.setFormatter(logging.Formatter(_FORMAT))
    logging.getLogger(LOGGER).addHandler(handler)
    logging.getLogger(LOGGER).setLevel(logging.DEBUG)


class DebugFile:
    """A file to which a thread writes the debug log from now on."""

    def __init__(self, path: Path) -> None:
        self._waiting: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_WAITING)
        self._thread = threading.Thread(target=self._write, args=[path], daemon=True)
        self._thread.start()
        log_to(QueueHandler(self._waiting))

    def close(self) -> None:
        """Wait a moment for the last lines."""
        with suppress(queue.Full):
            self._waiting.put_nowait(None)
        self._thread.join(_FLUSH_SECONDS)

    def _write(self, path: Path) -> None:
        file = RotatingFileHandler(path, "a", _MAX_BYTES, 1, delay=True, errors="backslashreplace")
        with suppress(OSError):
            path.parent.mkdir(0o700, exist_ok=True)
        while record := self._waiting.get():
            file.handle(record)
        file.close()
