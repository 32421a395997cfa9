"""Ties a remote command to this process's streams, signals and terminal."""

import os
import signal
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from ..client.run.execution import Execution, reason_of
from ..guest.command import LOST, Command, Result
from ..jobs.record import Job
from ..jobs.vm_sets import fold
from ..model.text import printable
from ..system import signals
from ..system.debug_log import ignored
from .output.failures import say_failure
from .output.messages import end_line, say
from .output.streams import Plain

_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_SIGNALS_TO_ABANDON = 3
_TICK_SECONDS = 1


def terminal_size() -> tuple[int, int]:
    for fd in (0, 1, 2):
        with ignored(OSError):
            size = os.get_terminal_size(fd)
            return size.lines or 24, size.columns or 80
    return 24, 80


@contextmanager
def _raw_terminal() -> Iterator[None]:
    mode = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with ignored(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, mode)


class _Signals:
    """Passes signals on, and leaves a command that will not end, which then gets TERM and KILL.

    That is at the third signal in quick succession, or `timeout` seconds after the first, or when
    the reader is stalled just after a signal.
    """

    def __init__(self, execution: Execution, output: Plain, timeout: float | None) -> None:
        self._execution = execution
        self._output = output
        self._timeout = timeout
        self._times: list[float] = []
        self._number = self._writes = 0
        self.stalled = False
        signals.handle(signals.ENDING, self._on_ending)
        signals.handle(_PASSED_ON, execution.send_signal)
        signals.handle([signal.SIGALRM], self._on_tick)

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signals.raise_on_first()

    def _on_ending(self, number: int) -> None:
        self._execution.send_signal(number)
        self._number, self._writes = number, self._output.writes
        self.stalled = bool(self._writes % 2)
        self._times.append(time.monotonic())
        if sum(self._times[-1] - earlier < 5 for earlier in self._times) >= _SIGNALS_TO_ABANDON:
            signals.interrupt(number)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def _on_tick(self, _: int) -> None:
        if not self._times:
            return
        waited = time.monotonic() - self._times[0]
        recent = time.monotonic() - self._times[-1] < 2.5 * _TICK_SECONDS
        stalled = recent and self._writes == self._output.writes and self._writes % 2
        self._writes = self._output.writes
        self.stalled = bool(self._writes % 2)
        if stalled or (self._timeout is not None and waited >= self._timeout):
            signals.interrupt(self._number)


def run_attached(
    job: Job,
    ranks: list[int],
    command: Command,
    output: Plain,
    timeout: float | None,
    is_for_all: bool = False,
) -> dict[int, Result]:
    """Run the command, and say what its status alone does not."""
    # What is typed at a terminal is not meant for several VMs at once.
    stdin = None if (len(ranks) > 1 and os.isatty(0)) or not command.has_input else 0
    with _raw_terminal() if command.terminal and os.isatty(0) else nullcontext():
        execution = Execution(job, ranks, command, stdin, output.feed)
        execution.on_notice = lambda rank, text: say(f"{fold([rank])} {text}")
        execution.is_for_all = is_for_all
        execution.start()
        if command.terminal:
            signals.handle([signal.SIGWINCH], lambda _: execution.resize(*terminal_size()))
        forwarding = _Signals(execution, output, timeout)
        try:
            results = execution.wait()
            forwarding.stalled = False
        finally:
            forwarding.close()
            if not forwarding.stalled:
                with suppress(BrokenPipeError):
                    output.finish()
    _explain(results, execution)
    return results


def _explain(results: dict[int, Result], execution: Execution) -> None:
    """Say each thing once, for all the VMs that it is true of."""
    several = len(results) > 1
    notes: dict[str, list[int]] = {}
    for rank, result in results.items():
        if result.outcome == LOST:
            note = f"the command was lost: {reason_of(result)}"
        elif several and result.status and not result.reason and result.status not in (130, 141):
            note = f"exited with status {result.status}"
        else:
            note = result.reason
        if note:
            notes.setdefault(printable(note), []).append(rank)
    for note, ranks in notes.items():
        say_failure(f"{fold(ranks)}: {note}", execution.cause_of(results[ranks[0]]))


def join(job: Job, rank: int, command: Command) -> int:
    command = command._replace(caller_cwd="/")
    return run_attached(job, [rank], command, Plain(), None)[rank].status


def join_terminal(job: Job, rank: int, argv: list[str], what: str) -> int:
    if not os.isatty(0):
        return join(job, rank, Command(argv, {}))
    say(f"this is {what}. Ctrl-] leaves it.")
    try:
        return join(job, rank, Command(argv, {}, terminal=terminal_size()))
    finally:
        end_line()
