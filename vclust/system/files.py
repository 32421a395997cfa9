"""Atomic writes, locks, and files on shared storage."""

import errno
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..model.errors import VclustError
from .debug_log import ignored

_SHARING_SECONDS = 5


def write_atomically(path: Path, data: bytes, durable: bool = True, mode: int = 0o600) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            os.fchmod(file.fileno(), mode)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException as error:
        with ignored(OSError):
            temporary.unlink()
        if isinstance(error, OSError):
            raise VclustError(f"cannot write {path}: {error.strerror}.") from None
        raise


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def copy_sparse(source: Path | str, target: Path | str) -> None:
    """Give the target the source's content, and its holes."""
    open(target, "wb").close()  # apart, as ext4 writes a file out at the close after a truncation
    with open(source, "rb") as original, open(target, "r+b") as copy:
        copy_data(original.fileno(), copy.fileno())


def copy_data(source: int, target: int) -> None:
    """Fill an empty file from another, whose holes stay holes."""
    end = 0
    os.ftruncate(target, os.fstat(source).st_size)
    try:
        while True:
            start = os.lseek(target, os.lseek(source, end, os.SEEK_DATA), os.SEEK_SET)
            end = os.lseek(source, start, os.SEEK_HOLE)
            while start < end:
                start += os.sendfile(target, source, start, end - start)
    except OSError as error:
        if error.errno != errno.ENXIO:  # there is no more data
            raise


def fingerprint(path: Path | str) -> list[int]:
    """Numbers that change whenever the file does."""
    found = os.stat(path)
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


def digest(*parts: object) -> str:
    """A short hash of some values, as the key of a cache."""
    import hashlib

    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


def path_for_children(fd: int) -> Path:
    """A path by which another process of this user can open a file that has no name."""
    return Path("/proc", os.readlink("/proc/self"), "fd", str(fd))


def entries(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except FileNotFoundError:
        return []


def is_gone(path: Path | str) -> bool:
    """Whether the file is known not to exist. If its storage fails, that is not known."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def refresh(directory: Path) -> None:
    """Make NFS read a directory again, where it would trust its cache for up to a minute."""
    with ignored(OSError):
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))


def await_shared(path: Path) -> bool:
    """Wait until a file from another host shows here, and say if it has. NFS has no event."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        for directory in reversed(path.parents[:5]):
            refresh(directory)
    return True


def disk_usage(directory: Path) -> int:
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                total += 512 * os.lstat(os.path.join(parent, name)).st_blocks
    return total


class Mount(NamedTuple):
    kind: str  # of its file system
    root: str  # the directory of that file system that is mounted


def mount_of(path: Path) -> Mount:
    fd = os.open(path, os.O_PATH)
    try:
        number = Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0]
    finally:
        os.close(fd)
    listing = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    mounts = (line.split(" ") for line in listing.split("\n"))
    return next((Mount(it[-3], it[3]) for it in mounts if it[0] == number), Mount("", ""))


def file_system(path: Path) -> str:
    return mount_of(path).kind


def is_in_memory(path: Path) -> bool:
    return file_system(path) in ("tmpfs", "ramfs", "rootfs")


def remove_tree(directory: Path) -> None:
    import shutil

    shutil.rmtree(directory, ignore_errors=True)


def remove_trees(paths: Iterable[Path], dry_run: bool) -> list[tuple[Path, int]]:
    """Remove each directory before taking the next. Return them with the bytes that they took."""
    removed = []
    for path in paths:
        removed.append((path, disk_usage(path)))
        if not dry_run:
            remove_tree(path)
    return removed


def acquire(fd: int, timeout: float | None = 0, mode: int = fcntl.LOCK_EX) -> bool:
    """Lock a file on local storage. After False the caller must close `fd`."""
    with suppress(BlockingIOError):
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
        return True
    if timeout == 0:
        return False
    # flock has no deadline, so a thread waits, on a copy that shares the lock.
    copy, acquired = os.dup(fd), threading.Event()

    def wait() -> None:
        try:
            fcntl.flock(copy, mode)
        finally:
            os.close(copy)
        acquired.set()

    threading.Thread(target=wait, daemon=True).start()
    return acquired.wait(timeout)


@contextmanager
def locked(path: Path, timeout: float, awaited: str) -> Iterator[None]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not acquire(fd, timeout):
            raise VclustError(f"gave up after {timeout:g} s of waiting for {awaited}.")
        yield
    finally:
        os.close(fd)
