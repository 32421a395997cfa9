"""A handle on a process, which cannot come to mean another process that gets its pid."""

import os
import select
import signal
import time
from contextlib import suppress
from typing import NamedTuple


class Handle(NamedTuple):
    pid: int
    start_time: int  # in ticks since the host's boot, so that setting the clock does not change it

    @classmethod
    def of(cls, pid: int) -> "Handle | None":
        """A handle on the process that has that pid now, or None if no such process lives."""
        import psutil

        try:
            booted, process = psutil.boot_time(), psutil.Process(pid)
            ticks = round((process.create_time() - booted) * os.sysconf("SC_CLK_TCK"))
            # A zombie whose other threads are still exiting has not let go of its memory yet.
            # The process's name could mislead psutil's count of them.
            if process.status() in ("zombie", "dead") and len(os.listdir(f"/proc/{pid}/task")) <= 1:
                return None
            return cls(pid, ticks) if psutil.boot_time() == booted else cls.of(pid)
        except (psutil.Error, OSError):
            return None

    @property
    def alive(self) -> bool:
        return self.of(self.pid) == self

    def _pidfd(self) -> int | None:
        try:
            return os.pidfd_open(self.pid)
        except (OSError, AttributeError):  # it is gone, or the kernel is older than 5.3
            return None

    def send_signal(self, number: int) -> None:
        fd = self._pidfd()
        with suppress(ProcessLookupError, PermissionError):
            if self.alive and fd is not None:
                signal.pidfd_send_signal(fd, number)
            elif self.alive:
                os.kill(self.pid, number)
        if fd is not None:
            os.close(fd)

    def wait(self, deadline: float) -> None:
        poll, fd = select.poll(), self._pidfd()
        if fd is not None:
            poll.register(fd)
        while self.alive and (left := deadline - time.monotonic()) > 0:
            poll.poll(1000 * left if fd is not None else 20)  # an old kernel has no event for it
        if fd is not None:
            os.close(fd)
