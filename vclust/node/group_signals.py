"""Tells whether a signal has come to this process alone, or to its children too.

Slurm does either, by its settings and by scancel's options. A signal is to arrive just once.
"""

import re
import signal
from pathlib import Path

from ..system import signals, spawn
from ..system.debug_log import ignored


class Witness:
    """A child that blocks every signal, so that the kernel keeps a list of them."""

    def __init__(self) -> None:
        self._child = _start()
        self._seen = 0  # a bit for each signal that has not been asked about

    def has_seen(self, number: int) -> bool:
        """Whether the children have had that signal since the last such question."""
        if self._pending():  # only a new child has an empty list
            successor = _start()  # first, so that no signal falls between the two
            self._seen |= self._pending()
            self.close()
            self._child = successor or _start()  # the limit on processes may allow only one
        bit = 1 << (number - 1)
        self._seen, was_seen = self._seen & ~bit, self._seen & bit
        return bool(was_seen)

    def close(self) -> None:
        if self._child:
            with self._child as child:
                child.kill()
            self._child = None

    def _pending(self) -> int:
        with ignored(OSError):  # psutil does not read this line
            status = Path(f"/proc/{self._child.pid}/status").read_text() if self._child else ""
            if found := re.search(r"^ShdPnd:\s*(\w+)", status, re.M):
                return int(found[1], 16)
        return 0


def _start() -> spawn.Child | None:
    with signals.blocked(signal.valid_signals()), ignored(OSError):
        return spawn.start(["/bin/cat"], stdin=spawn.PIPE, cwd="/")
    return None
