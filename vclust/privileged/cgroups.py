"""A job's cgroups, on v1 and v2."""

import ctypes
import os
import re
import signal
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from ..model.errors import VclustError
from ..system.handles import Handle
from ..system.machine.topology import cgroup_of, memory_nodes, read_numbers
from .markers import Marker, Origin

PREFIX = "vclust-"  # of the name of a job's cgroups
# In a file such as memory.max, cpu.max or io.max. Some kernels write "none" as 19 digits.
_LIMIT = re.compile(r"(?!max)(.*[= ])?\d{1,18}(\s|$)", re.DOTALL)
_BPF, _QUERY = {"x86_64": 321, "ppc64le": 361, "s390x": 351}.get(os.uname().machine, 280), 16
_BPF_HOOKS = (*range(44), *range(49, 54))  # all at which a cgroup can have a program


class Unkillable(VclustError):
    """Processes have outlived SIGKILL, as in a stalled file system."""


def origin_of(pid: int) -> Origin:
    """Find a process's cgroups, and where those of its job go.

    On v1 they go beneath its own, whose limits therefore hold. On v2 they get no cpuset there,
    so they go to its slice, or without systemd to the nearest ancestor that no user controls,
    unless the job would then escape a limit or a filter.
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
    is_systemd = os.path.isdir("/run/systemd/system")
    inner_steps = takewhile(lambda step: step.suffix == ".slice" or not is_systemd, chain[1:-1])
    depth = len(list(takewhile(lambda step: step.stat().st_uid == 0, inner_steps)))
    nearest = next(step for step in reversed(chain) if (step / "cpuset.cpus.effective").is_file())
    cpus, mems = (read_numbers(nearest / f"cpuset.{x}.effective") for x in ("cpus", "mems"))
    limits = [limit for step in chain[depth + 1 :] for limit in _limits_of(step)]
    home, parent = str(chain[-1]), str(chain[-1 if limits else depth])
    return Origin(str(mount), [home], [parent], [*cpus], [*mems], limits, is_systemd and not limits)


def _limits_of(cgroup: Path) -> Iterator[tuple[str, str]]:
    """What a process would shed by leaving this v2 cgroup, as names and values."""
    for path in cgroup.iterdir():
        if path.suffix in (".max", ".high", ".weight") and path.is_file():
            text = path.read_text().strip()
            if _LIMIT.match(text) and (path.suffix, text.split()[-1]) != (".weight", "100"):
                yield path.name, text
    call, fd = ctypes.CDLL(None).syscall, os.open(cgroup, os.O_RDONLY)
    for hook in _BPF_HOOKS:
        query = (ctypes.c_uint32 * 32)(fd, hook)  # the kernel puts the count of programs in [6]
        if call(_BPF, _QUERY, query, ctypes.sizeof(query)) == 0 and query[6]:
            yield "bpf", str(hook)
    os.close(fd)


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
    """One job's cgroup in each hierarchy."""

    def __init__(self, origin: Origin, name: str) -> None:
        self._origin = origin
        self._has_controllers = origin.parents != origin.homes or not origin.limits
        scope = f"{name}.scope" if origin.has_scope else ""
        self.paths = [Path(parent, scope, name) for parent in origin.parents]

    @classmethod
    def of(cls, marker: Marker) -> "JobCgroups | None":
        return marker.notes.origin and cls(marker.notes.origin, PREFIX + marker.name)

    def make(self, memory: int | None) -> None:
        """Make the cgroups. `memory` is a limit in MiB, and applies on v2."""
        origin, top = self._origin, self.paths[0]
        holder = self._start_scope() if origin.has_scope else None
        for path in self.paths:
            path.mkdir(0o755)
        if holder:  # a cgroup with a process of its own could enable no controller
            _write(top / "cgroup.procs", holder)
        if origin.unified and self._has_controllers:
            offered = Path(origin.unified, "cgroup.controllers").read_text().split()
            wanted = " ".join(f"+{name}" for name in ("cpuset", "memory") if name in offered)
            for parent in reversed(top.parents):
                if parent.is_relative_to(top.parent if holder else origin.unified):
                    _write(parent / "cgroup.subtree_control", wanted)
            if memory and "memory" in offered:
                _write(top / "memory.max", memory << 20)

    def _start_scope(self) -> int:
        """Have systemd delegate a scope. Return the pid that keeps it while this object lives."""
        scope = self.paths[0].parent
        parent = scope.parent.name if scope.parent.suffix == ".slice" else "-.slice"
        argv = ["systemd-run", "--quiet", "--collect", "--scope", f"--unit={scope.name}"]
        argv += [f"--slice={parent}", "-pDelegate=yes", "-pTasksMax=infinity"]
        argv += ["sh", "-c", "echo; read _"]
        self._holder = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env={"PATH": os.defpath})
        if self._holder.stdout and (said := self._holder.stdout.readline()) != b"\n":
            raise VclustError(f"systemd made no scope for the job: {os.fsdecode(said).strip()}")
        return self._holder.pid

    def confine(self, cpus: Collection[int]) -> None:
        if not set(cpus) <= set(self._origin.cpus):
            raise VclustError("the job's cores are not all in the caller's cpuset.")
        if self._has_controllers:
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
