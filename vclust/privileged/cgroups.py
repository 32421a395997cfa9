"""A job's cgroups, on v1 and v2."""

import os
import signal
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from ..model.errors import VclustError
from ..system.handles import Handle
from ..system.topology import cgroup_of, memory_nodes, read_numbers

_LIMITS = ("memory.max", "memory.high", "memory.*swap.max", "pids.max", "hugetlb.*.max")
_DEVICE_LIMITS = ("io.max", "rdma.max")  # a device, then NAME=LIMIT pairs


class Unkillable(VclustError):
    """Processes have outlived SIGKILL, as in a stalled file system."""


class Origin(NamedTuple):
    """Where a caller is, and what it may use there. The first hierarchy has the cpuset."""

    unified: str | None  # v2's mount point
    homes: list[str]  # its cgroup in each hierarchy
    parents: list[str]  # where its job's go
    cpus: list[int]
    mems: list[int]
    limits: list[tuple[str, str]]


def origin_of(pid: int) -> Origin:
    """Find a process's cgroups, and where those of its job go.

    On v1 they go beneath its own, whose limits therefore hold. On v2 a cgroup with processes
    cannot have such children. The job goes beneath the nearest ancestor that no user controls,
    and gets a copy of the limits between that and the caller.
    """
    if cpuset := cgroup_of(pid, "cpuset"):
        homes = [Path(*found) for found in (cpuset, cgroup_of(pid, "freezer")) if found]
        cpus, mems = (read_numbers(homes[0] / f"cpuset.effective_{x}") for x in ("cpus", "mems"))
        names = list(dict.fromkeys(map(str, homes)))
        return Origin(None, names, names, list(cpus), list(mems), [])
    mount, inner = cgroup_of(pid, "") or (Path("/nonexistent"), Path())
    if not (mount / "cpuset.cpus.effective").exists():
        raise VclustError("this host has no cpuset cgroup controller, on v1 or v2.")
    chain = [mount / step for step in (*reversed(inner.parents), inner)]
    depth = 0
    while depth + 2 < len(chain) and chain[depth + 1].stat().st_uid == 0:
        depth += 1
    nearest = next(step for step in reversed(chain) if (step / "cpuset.cpus.effective").is_file())
    cpus, mems = (read_numbers(nearest / f"cpuset.{x}.effective") for x in ("cpus", "mems"))
    limits = _tightest(chain[depth + 1 :])
    return Origin(str(mount), [str(chain[-1])], [str(chain[depth])], list(cpus), list(mems), limits)


def _tightest(cgroups: Iterable[Path]) -> list[tuple[str, str]]:
    """The lowest of each v2 limit in these cgroups, as a file's name and what to write to it."""
    lowest: dict[tuple[str, str], tuple[Fraction, str]] = {}

    def note(name: str, topic: str, amount: Fraction, text: str) -> None:
        lowest[name, topic] = min(lowest.get((name, topic), (amount, text)), (amount, text))

    for cgroup in cgroups:
        for path in _files(cgroup, (*_LIMITS, "cpu.max")):
            text = path.read_text().strip()
            if not text.startswith("max"):  # cpu.max is a quota and a period
                quota, period = [*map(int, text.split()), 1][:2]
                note(path.name, "", Fraction(quota, period), text)
        for path in _files(cgroup, _DEVICE_LIMITS):
            for device, *pairs in map(str.split, path.read_text().splitlines()):
                for topic, _, limit in (pair.partition("=") for pair in pairs):
                    if limit != "max":
                        text = f"{device} {topic}={limit}"
                        note(path.name, device + topic, Fraction(limit), text)
    return [(name, text) for (name, _), (_, text) in lowest.items()]


def _files(cgroup: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match. In a delegated cgroup, a user may have a directory of such a name."""
    return [path for pattern in patterns for path in cgroup.glob(pattern) if path.is_file()]


def _write(path: Path, value: object) -> None:
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _members(cgroup: Path) -> set[int]:
    """The pids in a cgroup, and in those beneath it."""
    found: set[int] = set()
    for directory, _, _ in os.walk(cgroup):
        with suppress(OSError):
            found.update(map(int, Path(directory, "cgroup.procs").read_text().split()))
    return found


class JobCgroups:
    def __init__(self, origin: Origin, name: str) -> None:
        self._origin = origin
        self.paths = [Path(parent, name) for parent in origin.parents]

    def make(self, memory: int | None) -> None:
        """Make the cgroups. `memory` is a limit in MiB, and applies on v2."""
        origin, top = self._origin, self.paths[0]
        if origin.unified:
            offered = Path(origin.unified, "cgroup.controllers").read_text().split()
            wanted = " ".join(f"+{name}" for name in ("cpuset", "memory") if name in offered)
            for parent in reversed(top.parents):
                if parent.is_relative_to(origin.unified):
                    _write(parent / "cgroup.subtree_control", wanted)
        for path in self.paths:
            path.mkdir(0o755)
        for name, text in origin.limits:
            _write(top / name, text)
        if origin.unified and memory and (top / "memory.max").exists():
            inherited = int(dict(origin.limits).get("memory.max", memory << 20))
            _write(top / "memory.max", min(memory << 20, inherited))

    def confine(self, cpus: Collection[int]) -> None:
        if not set(cpus) <= set(self._origin.cpus):
            raise VclustError("the job's cores are not all in the caller's cpuset.")
        mems = set(memory_nodes(cpus)) & set(self._origin.mems) or self._origin.mems
        _write(self.paths[0] / "cpuset.cpus", ",".join(map(str, cpus)))
        _write(self.paths[0] / "cpuset.mems", ",".join(map(str, mems)))

    def admit(self, process: Handle) -> None:
        """Move a process in. A cgroup takes a bare pid, so that is checked before and after."""
        for path in self.paths:
            if process.alive:
                _write(path / "cgroup.procs", process.pid)
        if not process.alive:
            self._send_home([h for pid in _members(self.paths[0]) if (h := Handle.of(pid))])
            raise VclustError("the process that asked is gone.")

    def remove(self, spared: Sequence[Handle], seconds: float) -> None:
        """Kill all that is in them but this process and `spared`, which go back to the origin."""
        self._send_home(spared)
        own = Handle.of(os.getpid())
        if own and not self._send_home([own]) and self._origin.unified:  # the session has ended
            _write(Path(self._origin.unified, "cgroup.procs"), own.pid)
        deadline = time.monotonic() + seconds
        while True:
            for victim in self._kill():
                victim.wait(deadline)
            for path in self.paths:
                for directory, _, _ in os.walk(path, topdown=False):
                    with suppress(OSError):  # busy until the last member has quite gone
                        os.rmdir(directory)
            if not any(path.exists() for path in self.paths):
                return
            if time.monotonic() > deadline:
                raise Unkillable(f"processes in {self.paths[0]} outlived SIGKILL by {seconds:g} s.")
            time.sleep(0.005)  # cgroup v1 has no event for that

    def _send_home(self, processes: Sequence[Handle]) -> bool:
        arrived = True
        for path, home in zip(self.paths, self._origin.homes, strict=True):
            inside = _members(path)
            for process in processes:
                try:
                    if process.pid in inside and process.alive:
                        _write(Path(home, "cgroup.procs"), process.pid)
                except OSError:
                    arrived = False
        return arrived

    def _kill(self) -> list[Handle]:
        """Kill all members, while they are frozen so that a fork loop cannot outrun the list."""
        unified = self._origin.unified
        freezer = self.paths[-1] / ("cgroup.freeze" if unified else "freezer.state")
        if os.getpid() in _members(self.paths[-1]):
            raise VclustError(f"the helper cannot leave {self.paths[-1]}.")
        with suppress(FileNotFoundError):
            _write(freezer, 1 if unified else "FROZEN")
        try:
            handles = [h for pid in self._everyone() if (h := Handle.of(pid))]
            still_inside = self._everyone()  # so each handle is of a member, and not a successor
            victims = [handle for handle in handles if handle.pid in still_inside]
            for victim in victims:
                victim.send_signal(signal.SIGKILL)
            with suppress(FileNotFoundError):  # since Linux 5.14; it misses nobody
                _write(self.paths[0] / "cgroup.kill", 1)
        finally:
            with suppress(FileNotFoundError):
                _write(freezer, 0 if unified else "THAWED")
        return victims

    def _everyone(self) -> set[int]:
        return set().union(*map(_members, self.paths)) - {os.getpid()}
