"""Root's own record of each job on this host. Where it and etcd differ, this one counts.

A marker is written before what it describes is made, and removed last. Whoever works on a job
holds the lock of its marker. Both it and the cgroups vanish when the host restarts.
"""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ..keystore.values import FORMAT, Identity, Status
from ..model.errors import VclustError
from ..system import codec
from ..system.handles import Handle
from .messages import Create, Lent

MARKERS = Path("/run/vclust/jobs")


class Origin(NamedTuple):
    """Where a caller is, and what it may use there. The first hierarchy has the cpuset."""

    unified: str | None  # v2's mount point
    homes: list[str]  # its cgroup in each hierarchy
    parents: list[str]  # where its job's go
    cpus: list[int]
    mems: list[int]
    limits: list[tuple[str, str]]  # on v2, those that keep the job beneath its caller
    has_scope: bool = False  # systemd delegates one to the job


class Notes(Struct, frozen=True):
    """What a marker says of a local job, of a Slurm step, or of an IOMMU group that is lent."""

    uid: int | None = None  # None while the marker is new
    job: Identity | None = None
    request: Create | None = None
    launcher: Handle | None = None  # of a step that has PCI devices, its task
    origin: Origin | None = None  # None until the launcher has been moved in
    step: str | None = None  # its name in etcd
    network_ids: tuple[int, ...] = ()
    crowd: int = 0  # how many hosts of the step log in to etcd together
    is_over: bool = False  # it has ended, and only what it held has yet to be released
    devices: Lent = []
    memlock: tuple[int, int] | None = None  # the launcher's limits before it had devices
    borrower: str = ""  # the path of the marker of the job that has the group
    drivers: dict[str, tuple[str, str]] = {}  # each device's earlier driver and driver_override
    writer: Handle | None = None  # the last process that was to change one of them


class _Outcome(Struct):
    job: Status | None = None  # once a job has a result, that stands among its other fields


class Marker:
    """A file to which each save adds a line of JSON, so that one cut short loses nothing."""

    def __init__(self, path: Path, fd: int) -> None:
        self.name = path.name  # a local job's is its cluster
        self.path = path
        self._fd = fd
        self._load()

    def save(self, **changes: object) -> None:
        """Change some fields of `notes`."""
        if any(getattr(self.notes, name) != value for name, value in changes.items()):
            line = codec.encode({"format": FORMAT, **changes}) + b"\n"
            size = os.fstat(self._fd).st_size
            if os.pwrite(self._fd, line, size) != len(line):
                os.ftruncate(self._fd, size)
                raise VclustError(f"there is no room in {self.path.parent}.")
            self._load()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.notes = Notes()

    def _load(self) -> None:
        lines = os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\n")[:-1]
        fields = dict(field for line in lines for field in codec.decode(line, dict).items())
        self.notes = codec.convert(fields, Notes)
        self.status = codec.convert(fields, _Outcome).job or Status()


def peek(name: str, directory: Path = MARKERS) -> Marker | None:
    """Read a marker as it is now, without its lock. It cannot be saved."""
    try:
        with (directory / name).open("rb") as file:
            return Marker(directory / name, file.fileno())
    except FileNotFoundError:
        return None


def peek_all(directory: Path = MARKERS) -> list[Marker]:
    names = (path.name for path in directory.glob("*") if path.suffix != ".handover")
    return [marker for name in names if (marker := peek(name, directory))]


@contextmanager
def locked_marker(name: str, timeout: float, directory: Path = MARKERS) -> Iterator[Marker]:
    """Lock a marker, or raise TimeoutError. A new one goes again unless it is saved."""
    for place in (directory.parent, directory):
        place.mkdir(0o700, exist_ok=True)
    path, deadline = directory / name, time.monotonic() + timeout
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            if not _lock(fd := file.fileno(), deadline - time.monotonic()):
                raise TimeoutError(f"another helper has been busy with it for {timeout:g} s")
            if os.fstat(fd).st_nlink:  # else the last holder removed it
                try:
                    yield Marker(path, fd)
                finally:
                    if os.fstat(fd).st_nlink and not os.fstat(fd).st_size:
                        path.unlink()
                return


def _lock(fd: int, seconds: float) -> bool:
    """Lock a file. flock has no deadline, so a thread waits, on a copy that shares the lock."""

    def wait(copy: int) -> None:
        with open(copy, "rb"):
            fcntl.flock(copy, fcntl.LOCK_EX)

    if seconds > 0:
        waiter = threading.Thread(target=wait, args=[os.dup(fd)], daemon=True)
        waiter.start()
        waiter.join(seconds)
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
