"""A whole terminal that a command draws on, and leaves as it has found it."""

import os
import select
import signal
import termios
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ...system.debug_log import ignored

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # its other screen, with no cursor
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"
_LOCAL_MODES, _CHARACTERS = 3, 6  # their places among a terminal's attributes


class Screen:
    def __init__(self, wakings: int) -> None:
        self._inputs = [wakings, 0] if os.isatty(0) else [wakings]
        self._mode = termios.tcgetattr(0) if os.isatty(0) else None

    @property
    def size(self) -> tuple[int, int]:
        """Columns and lines."""
        columns, lines = os.get_terminal_size(1)
        return columns or 80, lines or 24

    def draw(self, lines: Sequence[str]) -> None:
        *upper, last = lines
        _write(_HOME + "".join(f"{_CLEAR_LINE}{it}\r\n" for it in upper) + _CLEAR_BELOW + last)

    def keys(self, seconds: float) -> bytes:
        """Wait that long for what is typed. It is empty also if the screen must be drawn again."""
        typed = b""
        for fd in select.select(self._inputs, [], [], seconds)[0]:
            if not (data := os.read(fd, 256)):
                self._inputs.remove(fd)
            elif fd == 0:
                typed = data
        return typed

    def enter(self) -> None:
        if self._mode:
            mode = termios.tcgetattr(0)
            mode[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
            mode[_CHARACTERS][termios.VMIN], mode[_CHARACTERS][termios.VTIME] = 1, 0
            termios.tcsetattr(0, termios.TCSANOW, mode)
        _write(_ENTER)

    def leave(self) -> None:
        with ignored(OSError, termios.error):  # it has hung up
            if self._mode:
                termios.tcsetattr(0, termios.TCSAFLUSH, self._mode)
            _write(_LEAVE)


@contextmanager
def full_screen() -> Iterator[Screen]:
    """Stdout must be a terminal. Ctrl-Z gives it back too, until the command is continued."""

    def wake(*_: object) -> None:
        with ignored(BlockingIOError):
            os.write(waker, b".")

    def suspend(*_: object) -> None:
        screen.leave()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)
        screen.enter()
        wake()

    with ExitStack() as held:
        wakings, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        held.callback(os.close, wakings)
        held.callback(os.close, waker)
        screen = Screen(wakings)
        held.callback(screen.leave)
        for number, handler in ((signal.SIGWINCH, wake), (signal.SIGTSTP, suspend)):
            held.callback(signal.signal, number, signal.signal(number, handler))
        screen.enter()
        yield screen


def _write(text: str) -> None:
    left = text.encode(errors="backslashreplace")
    while left:
        left = left[os.write(1, left) :]
