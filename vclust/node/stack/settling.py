"""Waits until a service that has no healthcheck is past its start.

The host looks, since a command in an emulated guest would cost as much as the service's own start.
"""

import asyncio
import time

import psutil

from ...system.debug_log import ignored

_PAUSE_SECONDS = 0.015
_QUIET_SAMPLES = 4
_BUSY_SECONDS = 3  # of CPU time, after which one that computes counts as up
_MOST_SECONDS = 15  # for one that gets little of it


async def await_idle(qemu_pid: int) -> None:
    """Return when no thread of that QEMU runs, or waits for a CPU or a disk."""
    deadline, quiet, busy = time.monotonic() + _MOST_SECONDS, 0, None
    used_before: float | None = None
    while quiet < _QUIET_SAMPLES and time.monotonic() < deadline:
        await asyncio.sleep(_PAUSE_SECONDS)
        with ignored(psutil.Error):  # a thread may end meanwhile
            last, busy, earlier, quiet = busy, None, quiet, 0
            busy = last if last and _is_busy(last) else _busy_thread(qemu_pid)
            quiet = 0 if busy else earlier + 1
            used = sum(psutil.Process(qemu_pid).cpu_times()[:2])
            used_before = used if used_before is None else used_before
            if used - used_before >= _BUSY_SECONDS:
                return


def _busy_thread(pid: int) -> psutil.Process | None:
    threads = (psutil.Process(it.id) for it in psutil.Process(pid).threads())
    return next(filter(_is_busy, threads), None)


def _is_busy(thread: psutil.Process) -> bool:
    return thread.status() != psutil.STATUS_SLEEPING
