"""A task's stdin, stdout and stderr, which are files of the host."""

import errno
import fcntl
import os
import time
from collections.abc import Sequence
from functools import cached_property

from ...checkpoints.work import KeptOutput
from ...guest.wire import Kind, Payload
from ...model.tasks.task import Options, expand, is_per_task, output_files
from ...system.debug_log import ignored
from ..messages import StartTask

# Opening a pipe by mistake must not stop the node agent.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_MAX_LINE = 1 << 20
_LOCK_SECONDS = 0.25


class TaskFiles:
    """One attempt's files. Its methods raise OSError with a whole message.

    Most tasks of a sweep are silent, so a default output file is made only when it is written.
    """

    def __init__(self, options: Options, order: StartTask, name: str) -> None:
        self._options = options
        self._order = order
        self._name = name
        self.outputs: dict[str, int] = {}
        self._input = -1
        self._can_lock = True
        self.has_lost_output = False  # since its checkpoint
        self._unfinished: dict[Kind, bytes] = {}  # the last line of each stream to a shared file

    @cached_property
    def _paths(self) -> dict[Kind, str]:
        order = self._order
        out, err = output_files(self._options, order.outputs, order.id, self._name, order.index)
        return {Kind.STDOUT: out, Kind.STDERR: err or out}

    def open(self, fed: int = 0, kept: Sequence[KeptOutput] = ()) -> None:
        """A task from a checkpoint has read `fed` bytes, and goes on where its outputs were."""
        options = self._options
        if options.stdin:
            path = expand(options.stdin, self._order.id, self._name, self._order.index)
            try:
                self._input = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                if fed:
                    os.lseek(self._input, fed, os.SEEK_SET)
            except OSError as error:
                raise OSError(f"cannot read {path}: {error.strerror}") from None
        for output in kept:
            self._take_up(output)
        for kind, pattern in ((Kind.STDOUT, options.stdout), (Kind.STDERR, options.stderr)):
            if pattern:
                self._spare_input(self._paths[kind])
                is_shared = options.appends and not is_per_task(pattern)
                self._descriptor(self._paths[kind], 0 if is_shared else os.O_TRUNC)
                if is_shared:
                    streams = (it for it, path in self._paths.items() if path == self._paths[kind])
                    self._unfinished = dict.fromkeys(streams, b"") | self._unfinished
            elif self._order.is_again and self._paths[kind] not in self.outputs:
                with ignored(OSError):
                    os.unlink(self._paths[kind])

    def keep(self) -> tuple[KeptOutput, ...]:
        """How far its outputs are, for a checkpoint."""
        return tuple(
            KeptOutput(int(kind), path, None, self._unfinished[kind])
            if kind in self._unfinished
            else KeptOutput(int(kind), path, os.fstat(self.outputs[path]).st_size)
            for kind, path in self._paths.items()
            if path in self.outputs
        )

    def retire(self) -> None:
        """Leave its unfinished lines to the job that restores the checkpoint."""
        self._unfinished = dict.fromkeys(self._unfinished, b"")

    def _take_up(self, output: KeptOutput) -> None:
        """What it has written since the checkpoint is about to come again."""
        kind = Kind(output.kind)
        if output.size is None:
            if output.path == self._paths[kind]:
                self._unfinished[kind] = output.unfinished
            elif output.unfinished:  # it has a file to itself now
                self._append(self._paths[kind], output.unfinished)
            return
        size = os.fstat(fd := self._descriptor(self._paths[kind], 0)).st_size
        if size > output.size:
            os.ftruncate(fd, output.size)
        self.has_lost_output |= size < output.size

    def read(self, size: int) -> bytes:
        try:
            return os.read(self._input, size)
        except OSError as error:
            raise OSError(f"cannot read its stdin: {error.strerror}") from None

    def write(self, kind: Kind, data: Payload) -> None:
        """Write a task's output. A file that other tasks write too gets only whole lines."""
        if kind not in self._unfinished:
            self._append(self._paths[kind], data)
            return
        lines, newline, rest = (self._unfinished[kind] + data).rpartition(b"\n")
        lines += newline
        if len(rest) > _MAX_LINE:
            lines, rest = lines + rest, b""
        self._unfinished[kind] = rest
        if lines:
            self._append_shared(self._paths[kind], lines)

    def close(self) -> None:
        """Close the files, blocking until outputs are durable: a success is never run again."""
        fault = None
        for kind, rest in self._unfinished.items():
            try:
                if rest:
                    self._append_shared(self._paths[kind], rest + b"\n")
            except OSError as error:
                fault = error
        if self._input >= 0:
            os.close(self._input)
        for path, fd in self.outputs.items():
            for step in (os.fdatasync, os.close):
                try:
                    step(fd)
                except OSError as error:
                    fault = fault if error.errno == errno.EINVAL else _cannot_write(path, error)
        if fault:
            raise fault

    def _append(self, path: str, data: Payload) -> None:
        fd, view = self._descriptor(path, os.O_TRUNC), memoryview(data)
        try:
            while view:
                view = view[os.write(fd, view) :]
        except OSError as error:
            raise _cannot_write(path, error) from None

    def _append_shared(self, path: str, lines: bytes) -> None:
        """Append under a lock, without which two hosts on NFS could write at the same place."""
        self._can_lock = self._can_lock and _lock(self.outputs[path])
        try:
            self._append(path, lines)
        finally:
            with ignored(OSError):
                fcntl.lockf(self.outputs[path], fcntl.LOCK_UN)

    def _spare_input(self, path: str) -> None:
        is_file = self._input >= 0 and os.path.isfile(path)
        if is_file and os.path.samestat(os.fstat(self._input), os.stat(path)):
            raise OSError(f"{path} is both its input and its output")

    def _descriptor(self, path: str, flags: int) -> int:
        if path not in self.outputs:
            try:
                if not os.path.lexists(directory := os.path.dirname(path)):
                    os.makedirs(directory, exist_ok=True)
                self.outputs[path] = os.open(path, _WRITE | flags, 0o666)
            except OSError as error:
                raise _cannot_write(path, error) from None
        return self.outputs[path]


def _lock(fd: int) -> bool:
    """Try to lock a file. All ranks wait meanwhile, so a holder that stays is passed over."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:  # the file system may have no locks
            if error.errno not in (errno.EAGAIN, errno.EACCES) or time.monotonic() > deadline:
                return False
        time.sleep(0.002)


def _cannot_write(path: str, error: OSError) -> OSError:
    return OSError(f"cannot write {path}: {error.strerror}")
