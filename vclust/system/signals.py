"""The signals that ask a command to end, and those with which a scheduler warns a job."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from .debug_log import ignored

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# All that can be caught, except those that the kernel sends a process about its own work.
WARNINGS = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD, signal.SIGPIPE),
    *(signal.SIGXFSZ, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
}
_NUDGE = signal.SIGURG
_received: set[int] = set()


class Interrupted(KeyboardInterrupt):
    """A signal asks the program to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def handle(numbers: Iterable[int], handler: Callable[[int], None]) -> None:
    def call(number: int, frame: FrameType | None) -> None:
        _received.add(number)
        handler(number)

    for number in numbers:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, call)


def intercept_all(on_signal: Callable[[int], object]) -> None:
    """Block the warnings, in programs that are started from now on too, and tell of each.

    Call it before any other thread exists. Ignoring them would not do, as QEMU sets handlers.
    """

    def listen() -> None:
        while True:
            on_signal(signal.sigwait(WARNINGS))

    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
    threading.Thread(target=listen, daemon=True).start()


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """A program that this thread starts within the block does not get those signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ignore_from_now() -> None:
    """Ignore the ending signals, with a handler, since children would inherit SIG_IGN."""
    handle(ENDING, lambda _: None)


def interrupt(number: int) -> None:
    ignore_from_now()  # the clean-up that follows is bounded, and must finish
    raise Interrupted(number)


def raise_on_first() -> None:
    handle(ENDING, interrupt)


def set_up() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited as ignored, statuses are lost
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    handle([_NUDGE], lambda _: None)
    threading.Thread(target=_nudge_main_thread, args=(arrivals,), daemon=True).start()
    sys.unraisablehook = _raise_again
    raise_on_first()


def pass_on_ctrl_c() -> None:
    """Die of Ctrl-C, since a shell script stops only if its command did."""
    with ignored(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        in_script = os.tcgetpgrp(terminal.fileno()) == os.getpgrp() != os.getpid()
        if in_script and signal.SIGINT in _received:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def _nudge_main_thread(arrivals: int) -> None:
    """Wake the main thread after a signal, which any other thread may have taken."""
    while numbers := os.read(arrivals, 256):
        if set(numbers) != {_NUDGE}:
            signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)


def _raise_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Repeat a signal whose exception Python dropped, as it does inside a finaliser."""
    if isinstance(unraisable.exc_value, Interrupted):
        raise_on_first()
        threading.Timer(0.01, os.kill, (os.getpid(), unraisable.exc_value.number)).start()
    else:
        sys.__unraisablehook__(unraisable)
