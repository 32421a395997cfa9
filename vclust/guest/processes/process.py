"""One running command: its streams, its process group and its result."""

import fcntl
import os
import signal
import struct
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from resource import struct_rusage

from .. import command as outcomes
from ..command import Command, Result
from ..kernel import oom_kills
from ..link import BULK, Outbox, widen
from ..loop import Loop
from ..wire import CHUNK, NUMBER, Kind, Payload, encode
from . import cgroups
from .process_tree import ProcessTree, has_child
from .spawn import spawn, spawn_plainly

# How long output is still collected from processes that a command left in the background.
LINGER_SECONDS = 1.0
_END_OF_FILE_SECONDS = 0.25
_MAX_PIPE_CONTENT = 1 << 20
_buffer = memoryview(bytearray(CHUNK))


def _set_size(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _read(fd: int, limit: int) -> int | None:
    """Fill the buffer. Return 0 at the end of the stream, and None if nothing is there yet."""
    try:
        return os.readv(fd, [_buffer[:limit]])
    except BlockingIOError:
        return None
    except OSError:  # how a terminal says that nobody has it open
        return 0


class Process:
    """A command from its start to its result. `send` takes each of its frames."""

    def __init__(
        self,
        loop: Loop,
        command: Command,
        window: int,
        send: Callable[[Kind, Payload], None],
        grace: float,
        in_vm: bool,
    ) -> None:
        self._loop = loop
        self._send = send
        self._grace = grace
        self._credit = self._window = window
        self._owed = 0
        self._is_held = False
        self._has_key = bool(command.key)
        self._is_terminal = bool(command.terminal)
        self._is_main = command.is_main
        self._timeout = command.timeout
        self._result: Result | None = None
        self._timed_out = self._stopping = self._input_ended = self._finished = False
        self._widened: set[int] = set()
        # Once the linger is over: how much more may come from before the command's exit.
        self._last_bytes: dict[Kind, int] | None = None
        self._cgroup = cgroups.create(command.cores, in_vm) if command.cores else ""
        self._is_killing = self._is_cut_short = False
        self._oom_kills = oom_kills() if in_vm else None
        self.pid = self._start(command, in_vm)
        self._tree: ProcessTree | None = None
        if command.cores:
            self._tree = ProcessTree(self.pid, command.key, self._cgroup)
        self._input = Outbox(loop, self._stdin, self._input_written)
        self._input.broken = self._stdin < 0
        self._watch_outputs()
        if command.timeout:
            loop.call_later(command.timeout, self._time_out)

    def _start(self, command: Command, in_vm: bool) -> int:
        ours: list[int] = []
        theirs: list[int] = []

        def keep(mine: int, other: int) -> int:
            ours.append(mine)
            theirs.append(other)
            os.set_blocking(mine, False)
            return mine

        try:
            self._stdin = self._report = -1
            if command.terminal:
                master = keep(*os.openpty())
                _set_size(master, *command.terminal)
                self._stdin = keep(os.dup(master), os.dup(theirs[0]))
                self._outputs = {Kind.STDOUT: master}
            else:
                if command.has_input:
                    self._stdin = keep(*reversed(os.pipe()))
                else:
                    theirs.append(os.open(os.devnull, os.O_RDONLY))
                self._outputs = {Kind.STDOUT: keep(*os.pipe())}
                if not command.is_merged:
                    self._outputs[Kind.STDERR] = keep(*os.pipe())
            stdio = theirs[0], theirs[1], theirs[-1]
            if pid := spawn_plainly(command, stdio, in_vm, self._cgroup):
                return pid
            self._report = keep(*os.pipe())
            return spawn(command, stdio, theirs[-1], in_vm, self._cgroup)
        except OSError:
            theirs += ours
            cgroups.remove(self._cgroup)
            raise
        finally:
            for fd in theirs:
                os.close(fd)

    # Checkpoints.

    @property
    def awaits_restore(self) -> bool:
        return self._is_held and self._has_key

    def hold(self) -> None:
        """Send nothing more. The command runs on, until its pipes are full."""
        self._is_held = True
        self._watch_outputs()

    def resume(self, window: int) -> None:
        """Go on. With a `window` it has a new client, who knows of no bytes under way."""
        self._is_held = False
        if window:
            self._credit = self._window = window
            self._owed = -self._input.pending
        self._input_written(0)
        self._watch_outputs()
        self._take_last_bytes()
        self.finish_if_done()

    # Input.

    def write(self, data: Payload) -> None:
        if len(data) >= BULK:
            self._widen_once(self._stdin)
        self._input.write(data)
        self._input_written(0)

    def end_input(self) -> None:
        if self._is_terminal:
            self._type_end_of_file()
        else:
            self._input_ended = True
            self._input_written(0)

    def _type_end_of_file(self) -> None:
        """Keep typing Ctrl-D: each ends only one read, and a change of mode drops it."""
        if not self._input.broken:
            if not self._input.pending:
                self._owed -= 1
                self._input.write(b"\x04")
            self._loop.call_later(_END_OF_FILE_SECONDS, self._type_end_of_file)

    def _input_written(self, count: int) -> None:
        self._owed += count
        if self._is_held:
            return
        if self._owed >= self._window // 4:
            self._send(Kind.CREDIT, NUMBER.pack(self._owed))
            self._owed = 0
        if self._input.broken and not self._input_ended:
            self._input_ended = True
            self._send(Kind.STDIN_END, b"")
        if self._input_ended and not self._input.pending:
            self._close_input()

    def _close_input(self) -> None:
        if self._stdin >= 0:
            self._input.shut()
            os.close(self._stdin)
            self._stdin = -1

    def resize(self, rows: int, columns: int) -> None:
        if self._is_terminal and self._outputs:
            _set_size(self._outputs[Kind.STDOUT], rows, columns)

    # Output.

    def add_credit(self, count: int) -> None:
        starved = not self._credit
        self._credit += count
        if starved:
            self._watch_outputs()
            self._take_last_bytes()

    def close_output(self, kind: Kind) -> None:
        """Close an output whose reader is gone: a pipe breaks, and a terminal hangs up."""
        if self._is_terminal:
            self._close_input()
        if kind in self._outputs:
            self._end_output(kind)

    def _end_output(self, kind: Kind) -> None:
        fd = self._outputs.pop(kind)
        self._loop.remove_reader(fd)
        os.close(fd)
        self.finish_if_done()

    def _watch_outputs(self) -> None:
        for kind, fd in self._outputs.items():
            if self._credit and not self._is_held:
                self._loop.add_reader(fd, partial(self._pump, kind))
            else:
                self._loop.remove_reader(fd)

    def _pump(self, kind: Kind) -> None:
        fd = self._outputs[kind]
        size = _read(fd, self._credit)
        if size is None:
            if self._last_bytes is not None:
                self._abandon(kind)
            return
        if not size:
            self._end_output(kind)
            return
        self._credit -= size
        self._send(kind, _buffer[:size])
        if size >= BULK:
            self._widen_once(fd)
        if not self._credit:
            self._watch_outputs()
        if self._last_bytes is not None:
            self._last_bytes[kind] -= size
            if self._last_bytes[kind] <= 0:
                self._abandon(kind)

    def _widen_once(self, fd: int) -> None:
        if fd >= 0 and fd not in self._widened:
            self._widened.add(fd)
            widen(fd)

    def _end_linger(self) -> None:
        self._last_bytes = dict.fromkeys(self._outputs, _MAX_PIPE_CONTENT)
        self._take_last_bytes()

    def _take_last_bytes(self) -> None:
        while self._last_bytes is not None and self._outputs and self._credit and not self._is_held:
            self._pump(next(iter(self._outputs)))

    def _abandon(self, kind: Kind) -> None:
        """Drop what background processes write from now on; a closed pipe would kill them."""
        loop, fd = self._loop, self._outputs.pop(kind)

        def drop() -> None:
            if _read(fd, CHUNK) == 0:
                loop.remove_reader(fd)
                os.close(fd)

        loop.add_reader(fd, drop)
        self.finish_if_done()

    # The end.

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            if self._group_is_alive():
                os.killpg(self.pid, number)
            elif not self._result:
                os.kill(self.pid, number)

    def stop(self, number: int = signal.SIGTERM, grace: float | None = None) -> None:
        if not self._stopping or grace is not None:
            self._stopping = True
            if self._is_main and not self._result:
                os.kill(self.pid, number)
                os.kill(self.pid, signal.SIGCONT)
            else:
                hangs_up = self._is_terminal and number == signal.SIGTERM  # a shell ignores TERM
                numbers = (number, signal.SIGHUP) if hangs_up else (number,)
                self._signal_all(*numbers, signal.SIGCONT)
            self._loop.call_later(self._grace if grace is None else grace, self._kill)

    def _signal_all(self, *numbers: int) -> None:
        if self._tree:
            self._tree.send_signals(*numbers)
        else:
            for number in numbers:
                self.send_signal(number)

    def expect_shutdown(self) -> None:
        """Note that the rank is ending, so that a task's exit with 0 is no success."""
        self._is_cut_short = bool(self._tree)
        if self._is_terminal:
            self.send_signal(signal.SIGHUP)

    def drop_streams(self) -> None:
        self._close_input()
        for kind in list(self._outputs):
            self._abandon(kind)

    def exited(self, wait_status: int, usage: struct_rusage) -> None:
        self._loop.cancel(self._time_out)
        code = os.waitstatus_to_exitcode(wait_status)
        refusal = ""
        if self._report >= 0:
            with suppress(BlockingIOError):
                refusal = os.fsdecode(os.read(self._report, 4096))
            os.close(self._report)
        if self._timed_out:
            how = outcomes.TIMED_OUT, 124, f"timed out after {self._timeout:g} s"
        elif self._is_cut_short:
            how = outcomes.LOST, 125, "was shut down"
        elif code < 0:
            how = outcomes.SIGNALLED, 128 - code, self._memory_fault(code)
        elif refusal:
            how = outcomes.NOT_STARTED, code, refusal
        else:
            how = outcomes.EXITED, code, self._memory_fault(code)
        self._result = Result(*how, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10)
        self._loop.call_later(LINGER_SECONDS, self._end_linger)
        if self._is_main and self._stopping:
            self._signal_all(signal.SIGTERM, signal.SIGCONT)

    def _memory_fault(self, code: int) -> str:
        """The reason for a failure, if the kernel killed any process for lack of memory."""
        if not code or self._stopping or self._oom_kills is None or oom_kills() == self._oom_kills:
            return ""
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return "was killed, as the VM ran out of memory"
        return "failed after the VM had run out of memory, and killed a process"

    def finish_if_done(self) -> None:
        if not self._result or self._outputs or self._finished or self._is_held:
            return
        if (self._stopping or self._tree) and self._has_survivors():
            if self._is_killing:  # it may have been forked just as the others were killed
                self._signal_all(signal.SIGKILL)
            self.stop()
            return
        if self._cgroup:
            seconds = max(cgroups.cpu_seconds(self._cgroup), self._result.cpu_time or 0)
            self._result = self._result._replace(cpu_time=seconds)
            cgroups.remove(self._cgroup)
        self._finished = True
        self._close_input()
        self._loop.cancel(self._end_linger)
        self._loop.cancel(self._kill)
        self._send(Kind.RESULT, encode(self._result._asdict()))

    def _time_out(self) -> None:
        self._timed_out = True
        self.stop()

    def _kill(self) -> None:
        self._is_killing = True
        self._signal_all(signal.SIGKILL)
        self.finish_if_done()

    def _has_survivors(self) -> bool:
        """Whether any of its processes live. The costly search is only for a stopped command."""
        if self._tree and (self._stopping or self._cgroup):
            return bool(self._tree.find())
        return self._group_is_alive()

    def _group_is_alive(self) -> bool:
        """Whether its process group has a member. Orphans are the agent's children."""
        return has_child(os.P_PGID, self.pid)
