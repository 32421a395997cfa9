"""The calls that Python lacks. In an emulated guest they are far quicker than a program."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

# Flags of `mount`.
READ_ONLY, REMOUNT, BIND, MOVE, RECURSIVE, PRIVATE = (1 << bit for bit in (0, 5, 12, 13, 14, 18))
_DETACH = 2
_PR_SET_CHILD_SUBREAPER = 36
_FSCONFIG, _FSPICK, _RECONFIGURE, _AT_FDCWD = 431, 433, 7, -100


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    if _libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options) or None):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), target)


def unmount(path: str) -> None:
    """Also what is mounted within it."""
    if _libc.umount2(os.fsencode(path), _DETACH):
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)


def unshare(flags: int) -> None:
    if _libc.unshare(flags):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def forget_names(path: str) -> None:
    """Drop the unused names that the kernel has cached of a mount. Its options stay."""
    if (fd := _libc.syscall(_FSPICK, _AT_FDCWD, os.fsencode(path), 0)) >= 0:
        _libc.syscall(_FSCONFIG, fd, _RECONFIGURE, None, None, 0)
        os.close(fd)


def sync(path: str) -> None:
    """Write back one file system."""
    _libc.syncfs(fd := os.open(path, os.O_RDONLY))
    os.close(fd)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def read_accounts_from_files() -> None:
    """This libc is the host's, and the modules in the guest's nsswitch.conf are for another."""
    if hasattr(_libc, "__nss_configure_lookup"):  # musl has no such modules
        for database in (b"passwd", b"group", b"initgroups"):
            _libc["__nss_configure_lookup"](database, b"files")
