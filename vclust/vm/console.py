"""A VM's serial console, or a service's output, kept within a bound."""

from collections.abc import Callable
from pathlib import Path

from ..model.service import older_log
from ..system.debug_log import ignored

# The log and its predecessor are each at most this long.
LOG_SIZE = 1 << 20
_TAIL_SIZE = 16 << 10


class Console:
    """Writes the log, keeps its `tail` in memory, and tells `listeners` of each piece."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._size = log.stat().st_size if log.exists() else 0
        self.tail = b""
        self.total = 0
        self.listeners: set[Callable[[bytes], None]] = set()

    def write_line(self, line: bytes) -> None:
        self.write((b"\n" if self.tail.rpartition(b"\n")[2] else b"") + line + b"\n")

    def write(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_SIZE:]
        self.total += len(data)
        for listener in list(self.listeners):
            listener(data)
        with ignored(OSError):  # a full disk costs the log, not the VM
            if self._size + len(data) > LOG_SIZE:
                self._log.replace(older_log(self._log))
                self._size = 0
            with self._log.open("ab") as file:
                self._size += file.write(data)
