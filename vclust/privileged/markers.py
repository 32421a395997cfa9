"""Root's own record of each job on this host. For anything here, it counts, and etcd does not.

A marker is written before what it describes is made, and removed last. Whoever works on a job
holds the lock of its marker. Both it and the cgroups vanish when the host restarts.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..jobs.record import Job
from ..model.errors import VclustError
from ..system.codec import convert
from ..system.directories import make_directory
from ..system.files import acquire, entries
from ..system.processes import Handle
from ..system.records import FORMAT
from .cgroups import JobCgroups, Origin

MARKERS = Path("/run/vclust/jobs")
CGROUP_PREFIX = "vclust-"


class Marker:
    def __init__(self, path: Path, fd: int) -> None:
        self.name = path.name  # a local job's is its cluster
        self._path = path
        self._fd = fd
        # Each save adds a line, so one that is cut short loses nothing.
        lines = os.pread(fd, os.fstat(fd).st_size, 0).split(b"\n")[:-1]
        self._fields: dict[str, Any] = {}
        for line in lines:
            self._fields |= json.loads(line)

    def get(self, field: str) -> Any:
        return self._fields.get(field)

    @property
    def uid(self) -> int | None:
        """None if the marker is new."""
        return self._fields.get("uid")

    @property
    def launcher(self) -> Handle | None:
        return Handle(*self._fields["launcher"]) if self._fields.get("launcher") else None

    @property
    def job(self) -> Job | None:
        return convert(self._fields["job"], Job) if "job" in self._fields else None

    @property
    def request(self) -> dict[str, Any]:
        return dict(self._fields["request"])

    @property
    def origin(self) -> Origin | None:
        """None until the launcher has been moved in."""
        return Origin(*self._fields["origin"]) if self._fields.get("origin") else None

    @property
    def cgroups(self) -> JobCgroups | None:
        return self.origin and JobCgroups(self.origin, CGROUP_PREFIX + self.name)

    def save(self, **changes: Any) -> None:
        changes = {
            k: v for k, v in json.loads(json.dumps(changes)).items() if self._fields.get(k) != v
        }
        if changes:
            line = json.dumps({"format": FORMAT, **changes}).encode() + b"\n"
            size = os.fstat(self._fd).st_size
            if os.pwrite(self._fd, line, size) != len(line):
                os.ftruncate(self._fd, size)
                raise VclustError(f"there is no room in {self._path.parent}.")
            self._fields |= changes

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._fields = {}


def peek(name: str, directory: Path = MARKERS) -> Marker | None:
    """As it is now, without its lock. Not for changing."""
    try:
        with (directory / name).open("rb") as file:
            return Marker(directory / name, file.fileno())
    except FileNotFoundError:
        return None


def peek_all() -> Iterator[Marker]:
    """Those of local jobs."""
    return filter(None, (peek(path.name) for path in entries(MARKERS)))


@contextmanager
def locked_marker(name: str, timeout: float, directory: Path = MARKERS) -> Iterator[Marker]:
    """A new one if there is none; that goes again unless it is saved. Raise TimeoutError."""
    path = make_directory(directory) / name
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if not acquire(fd, timeout):
                raise TimeoutError(f"another helper has been busy with it for {timeout:g} s")
            if os.fstat(fd).st_nlink:  # else the last holder removed it
                try:
                    yield Marker(path, fd)
                finally:
                    if os.fstat(fd).st_nlink and not os.fstat(fd).st_size:
                        path.unlink()
                return
        finally:
            os.close(fd)
