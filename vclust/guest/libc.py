"""The calls that Python lacks. In an emulated guest they are far quicker than a program."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

# Flags of `mount`.
READ_ONLY, REMOUNT, BIND, MOVE, RECURSIVE, PRIVATE = (1 << bit for bit in (0, 5, 12, 13, 14, 18))
NO_ACCESS_TIMES = 1 << 10
_DETACH = 2
_PR_SET_CHILD_SUBREAPER = 36
_FSCONFIG, _FSPICK, _RECONFIGURE, _AT_FDCWD = 431, 433, 7, -100


def _check(result: int, path: str | None = None) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options) or None), target)


def set_read_only(path: str, is_read_only: bool = True) -> None:
    """Change one mount, and no other of the same file system."""
    mount("", path, flags=REMOUNT | BIND | (READ_ONLY if is_read_only else 0))


def unmount(path: str) -> None:
    """Detach a mount, and all that is mounted within it."""
    _check(_libc.umount2(os.fsencode(path), _DETACH), path)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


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
    """Look accounts up in files alone. The guest's NSS modules do not fit this libc, the host's."""
    if hasattr(_libc, "__nss_configure_lookup"):  # musl has no such modules
        for database in (b"passwd", b"group", b"initgroups"):
            _libc["__nss_configure_lookup"](database, b"files")
