"""Appends to a task log, and syncs in groups. It may be on NFS, so nothing locks."""

import asyncio
import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVarTuple

from ..jobs.record import Job
from ..model.errors import UsageError, VclustError, os_errors_as
from ..system import files
from ..system.debug_log import ignored
from . import log
from .log import History
from .task import Task, outputs_of

Facts = TypeVarTuple("Facts")
_GROUP_SECONDS = 0.1
_RETRY_SECONDS = 1


class Held(VclustError):
    """The last job to open the log has not closed it."""

    def __init__(self, holder: tuple[str, str]) -> None:
        super().__init__(f"job {holder[0]} has not closed the log.")
        self.holder = holder


class _Corrupt(OSError):
    pass


class Journal:
    """An open task log. While a `fault` keeps lines from being written, they wait.

    A file that `is_corrupt` is no longer this job's to write.
    """

    def __init__(
        self,
        path: str,
        job: Job,
        resumes: bool,
        dead: str | None,
        on_change: Callable[["Journal"], None],
        is_restored: bool = False,
    ) -> None:
        """Open the log, blocking. `dead` is a cluster that is known to have ended.

        If it `is_restored`, it is as a checkpoint has it, and its unfinished tasks go on.
        """
        self.path = path
        self.fault = ""
        self.is_corrupt = False
        self._on_change = on_change
        self._lines: list[tuple[Callable[..., str], tuple[object, ...]]] = []
        self._turn = asyncio.Lock()
        self._flusher: asyncio.Task[None] | None = None
        with os_errors_as(UsageError, f"cannot open the task log {path}"):
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)
        try:
            self._begin(job, resumes, dead, is_restored)
        except BaseException as error:
            os.close(self._fd)
            if isinstance(error, OSError):
                raise VclustError(_cannot_write(error.filename or path, error)) from None
            raise

    def _begin(self, job: Job, resumes: bool, dead: str | None, is_restored: bool) -> None:
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            raise UsageError(f"the task log {self.path} must be a plain file.")
        with open(self._fd, "rb", closefd=False) as file:
            history = History(self.path, dict[int, Task]()).take(file)
            length = file.tell()
        if history.holder and history.holder[1] not in (dead, job.cluster) and not is_restored:
            raise Held(history.holder)
        if history.tasks and not resumes:
            raise UsageError(
                f"{self.path} holds the tasks of an earlier job.",
                "Add --resume to run what has not succeeded, or choose another log.",
            )
        if not is_restored:
            history.give_up_saved()
        self.tasks, self._size = history.tasks, history.size
        self.earlier_size = history.size
        self.last_id = max(self.tasks, default=0)
        with suppress(FileExistsError):
            os.mkdir(outputs_of(self.path), 0o700)
        with os.scandir(outputs_of(self.path)) as found:
            self.had_outputs = any(found)
        if self._size < length == os.fstat(self._fd).st_size:
            os.ftruncate(self._fd, self._size)
        with ignored(OSError):
            if not self._size:
                os.fchmod(self._fd, 0o600)
        opening = log.opening(job, time.time(), is_restored)
        self._write(("\n" if history.lacks_newline else "") + opening)
        with ignored(OSError):  # not every file system can
            files.sync(Path(self.path).parent)

    @property
    def is_in_place(self) -> bool:
        try:
            return not self.is_corrupt and os.path.samestat(os.fstat(self._fd), os.stat(self.path))
        except OSError:
            return False

    def note(self, make_line: Callable[[*Facts], str], *facts: *Facts) -> None:
        """Add a line, which will soon be durable. Making lines in groups is much cheaper."""
        if self.is_corrupt:
            return
        self._lines.append((make_line, facts))
        if not self._flusher:
            self._flusher = asyncio.create_task(self._flush())

    async def sync(self, text: str = "") -> None:
        """Return once all that was noted, and `text`, is durable. A failure drops only `text`."""
        if fault := await asyncio.shield(self._sync(text)):
            raise VclustError(fault)

    @property
    def size(self) -> int:
        """Of all that is durable."""
        return self._size

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self._fd, count, start)

    async def close(self, is_saved: bool = False) -> None:
        if self._flusher:
            self._flusher.cancel()
        try:
            await self.sync(log.line("save" if is_saved else "close", at=time.time()))
        finally:
            self._lines.clear()
            os.close(self._fd)
            self._fd = -1

    async def _flush(self) -> None:
        while self._lines:
            await asyncio.sleep(_RETRY_SECONDS if self.fault else _GROUP_SECONDS)
            with ignored(VclustError):
                await self.sync()
        self._flusher = None

    async def _sync(self, text: str) -> str:
        async with self._turn:
            lines, self._lines, fault = self._lines, [], ""
            try:
                if lines or text:
                    noted = "".join(make_line(*facts) for make_line, facts in lines)
                    await asyncio.to_thread(self._write, noted + text)
            except _Corrupt as error:
                self._lines.clear()
                fault = _cannot_write(self.path, error)
                if not self.is_corrupt:
                    self.is_corrupt, self.fault = True, fault
                    self._on_change(self)
                return fault if text else ""
            except OSError as error:
                self._lines[:0], fault = lines, _cannot_write(self.path, error)
                if lines and not self._flusher:
                    self._flusher = asyncio.create_task(self._flush())
            if lines and fault != self.fault and not self.is_corrupt:
                self.fault = fault
                self._on_change(self)
            return fault

    def _write(self, text: str) -> None:
        """Append and sync. Of two jobs that begin at once, at most one passes both checks."""
        self._check()
        data, written = memoryview(text.encode()), 0
        try:
            while written < len(data):
                written += os.write(self._fd, data[written:])
            os.fdatasync(self._fd)
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += written
        self._check()

    def _check(self) -> None:
        try:
            found = os.fstat(self._fd)
        except OSError as error:  # how NFS says that another host has removed it
            raise _Corrupt(error.strerror) if error.errno == errno.ESTALE else error from None
        if self.is_corrupt or not found.st_nlink or found.st_size != self._size:
            raise _Corrupt("another program has changed or removed it")


def _cannot_write(path: str, error: OSError) -> str:
    return f"cannot write {path}: {error.strerror or error}."
