"""Whether another program holds a disk file, as far as its file system can say."""

import errno
import fcntl
import os
import stat
import struct

_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
# QEMU takes a shared lock on one byte for each right that it has, and one for each that it denies.
_QEMU_WRITES, _QEMU_DENIES_WRITES = 101, 201


def has_locks(path: str) -> bool:
    try:
        _is_locked(path, fcntl.F_WRLCK)
    except OSError:
        return False
    return True


def is_being_written(path: str) -> bool:
    return _is_held(path, _QEMU_WRITES, 1)


def is_held(path: str, may_share: bool) -> bool:
    """Whether a writer is kept out. With `may_share`, a QEMU that shares it does not count."""
    if may_share:
        return _is_held(path, _QEMU_DENIES_WRITES, 1)
    return _is_held(path, 0, 0) or _is_mounted(path)


def _is_held(path: str, start: int, length: int) -> bool:
    """Whether those bytes have any lock, or the file has an exclusive one of either kind."""
    try:
        if _is_locked(path, fcntl.F_WRLCK, start, length) or _is_locked(path, fcntl.F_RDLCK):
            return True
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_locked(path: str, against: int, start: int = 0, length: int = 0) -> bool:
    with open(path, "rb") as file:
        asked = _LOCK.pack(against, os.SEEK_SET, start, length, 0)
        return bool(_LOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK)


def _is_mounted(path: str) -> bool:
    """Whether a block device is mounted, or otherwise claimed by the host's kernel."""
    try:
        if stat.S_ISBLK(os.stat(path).st_mode):
            os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False
