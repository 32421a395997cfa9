"""vclust's own words, which go to stderr."""

import os
import threading
import time

from ...model.report import Reporter
from ...model.text import printable
from ...system.debug_log import ignored

_CLEAR_LINE = "\r\x1b[K"
_FRAME_SECONDS = 0.25
_SPINNER = "|/-\\"


def _write(text: str) -> None:
    with ignored(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def say(text: str) -> None:
    _write("vclust: " + printable(text, keep="\n\t") + "\n")


def end_line() -> None:
    _write("\n")


class TerminalReporter(Reporter):
    """Prints notices. On a terminal, a slow step shows on one line that is then wiped."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._text: str | None = None
        self._shown = self._drawing = False
        self._enabled = os.isatty(2) and os.environ.get("TERM") != "dumb"

    def notice(self, text: str) -> None:
        with self._changed:
            self._wipe()
            say(text)

    def show(self, line: str) -> None:
        """Print a line that is not vclust's own, and that has been made printable."""
        with self._changed:
            self._wipe()
            _write(f"{line}\n")

    def progress(self, text: str | None) -> None:
        with self._changed:
            self._text = text
            if text is None:
                self._wipe()
                self._changed.notify()
            elif self._enabled and not self._drawing:
                self._drawing = True
                threading.Thread(target=self._draw, daemon=True).start()

    def _wipe(self) -> None:
        if self._shown:
            _write(_CLEAR_LINE)
            self._shown = False

    def _draw(self) -> None:
        begun = time.monotonic()
        with self._changed:
            while not self._changed.wait_for(lambda: self._text is None, _FRAME_SECONDS):
                seconds = time.monotonic() - begun
                spinner = _SPINNER[int(seconds / _FRAME_SECONDS) % len(_SPINNER)]
                line = printable(f"{spinner} {self._text} ({seconds:.0f} s)")
                with ignored(OSError):
                    _write(_CLEAR_LINE + line[: (os.get_terminal_size(2).columns or 80) - 1])
                    self._shown = True
            self._drawing = False
