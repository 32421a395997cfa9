"""Keeps the guest's cache of files within what virtiofsd can hold, which has each of them open."""

from .files import read, write
from .loop import Loop

_FILES_A_SECOND = 100_000  # more than a guest can look up


class InodeLimit:
    """Polls the count of cached files. The kernel forgets them only when memory is short."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._limit = self._least = 0

    def keep_below(self, limit: int) -> None:
        """Keep to that many from now on; 0 is no limit."""
        self._loop.cancel(self._look)
        self._limit = limit
        if limit:
            self._least = self._least or _cached()
            self._look()

    def _look(self) -> None:
        if (count := _cached()) > self._least + self._limit // 2:
            forget_files()
            self._least = count = _cached()
        self._least = min(self._least, count)
        self._loop.call_later((self._least + self._limit - count) / _FILES_A_SECOND, self._look)


def forget_files() -> None:
    write("/proc/sys/vm/drop_caches", "4")  # it then logs no such request
    write("/proc/sys/vm/drop_caches", "2")


def _cached() -> int:
    return int(read("/proc/sys/fs/inode-nr").partition("\t")[0] or 0)
