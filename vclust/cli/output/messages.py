"""vclust's own words, which go to stderr, and the progress that shows among them."""

import os
import threading
import time

from ...model.measure import Measure
from ...model.report import Reporter
from ...model.text import printable
from ...system.debug_log import ignored
from .progress import FRAME_SECONDS, Pace, bar_line, plain_line, spinner_line
from .widths import terminal_width

_CLEAR_LINE = "\r\x1b[K"
_MARGIN = 3  # columns, so that the echo of Ctrl-C does not begin another line
# In a file, the first line comes after 5 s. The pauses then grow with the time that has passed.
_QUIET_SECONDS, _LEAST_PAUSE, _MOST_PAUSE = 5, 10, 300


def _write(text: str) -> None:
    with ignored(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(2) != os.getpgrp()
    except OSError:  # the terminal is not this session's
        return False


class _Stderr:
    """All lines pass through here, so that none lands in the middle of the line of progress."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._doing: str | Pace | None = None
        self._is_shown = self._has_thread = False

    def write_line(self, line: str) -> None:
        with self._changed:
            self._wipe()
            _write(f"{line}\n")

    def set_text(self, text: str | None) -> None:
        with self._changed:
            if text is None:
                self._doing = None
                self._wipe()
                self._changed.notify()
            elif not (isinstance(self._doing, Pace) and self._doing.measure.what == text):
                self._set(text)

    def set_measure(self, measure: Measure) -> None:
        with self._changed:
            if isinstance(self._doing, Pace) and self._doing.measure.what == measure.what:
                self._doing.note(measure, time.monotonic())
            else:
                self._set(Pace(measure, time.monotonic()))

    def _set(self, doing: str | Pace) -> None:
        self._doing, can_draw = doing, os.isatty(2) and os.environ.get("TERM") != "dumb"
        if not self._has_thread and (can_draw or isinstance(doing, Pace)):
            self._has_thread = True
            threading.Thread(target=self._draw if can_draw else self._log, daemon=True).start()

    def _wipe(self) -> None:
        if self._is_shown:
            self._is_shown = False
            _write(_CLEAR_LINE)

    def _after(self, seconds: float) -> str | Pace | None:
        """What is being done by then. With None, the thread that has asked must end."""
        self._changed.wait_for(lambda: self._doing is None, seconds)
        self._has_thread = self._doing is not None
        return self._doing

    def _draw(self) -> None:
        begun = time.monotonic()
        with self._changed:
            while (doing := self._after(FRAME_SECONDS)) is not None:
                if _is_in_background():  # the line is the shell's
                    self._is_shown = False
                    continue
                with ignored(OSError):
                    now, width = time.monotonic(), (terminal_width(2) or 0) - _MARGIN
                    if isinstance(doing, Pace):
                        _write(_CLEAR_LINE + bar_line(doing, now, width))
                    else:
                        _write(_CLEAR_LINE + spinner_line(doing, now - begun, width))
                    self._is_shown = True

    def _log(self) -> None:
        begun, pause = time.monotonic(), float(_QUIET_SECONDS)
        with self._changed:
            while (doing := self._after(pause)) is not None:
                now = time.monotonic()
                if isinstance(doing, Pace):
                    say(plain_line(doing, now))
                pause = min(max((now - begun) / 4, _LEAST_PAUSE), _MOST_PAUSE)


_stderr = _Stderr()


def say(text: str) -> None:
    _stderr.write_line("vclust: " + printable(text, keep="\n\t"))


def show_line(line: str) -> None:
    """Print a line that is not vclust's own, and that has been made printable."""
    _stderr.write_line(line)


def end_line() -> None:
    _stderr.write_line("")


class QuietReporter(Reporter):
    """Prints notices, and no progress."""

    def notice(self, text: str) -> None:
        say(text)


class TerminalReporter(QuietReporter):
    """On a terminal, slow work shows on one line that is then wiped.

    Elsewhere, measured work that lasts gets a plain line now and then.
    """

    shows_measures = True

    def progress(self, text: str | None) -> None:
        _stderr.set_text(text)

    def measure(self, measure: Measure) -> None:
        _stderr.set_measure(measure)
