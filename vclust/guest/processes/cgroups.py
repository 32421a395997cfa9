"""A cgroup for one command, where the agent may make one: v2, or else v1's `cpu`."""

import os
from contextlib import suppress
from functools import cache

from ..files import read, write

ROOT = "/sys/fs/cgroup"


def own(controller: str = "") -> str:
    """This process's cgroup: of that controller, or with none of v2. Empty if it has none."""
    top = f"{ROOT}/{controller}".rstrip("/")
    return own_below(top, controller) if os.path.exists(f"{top}/cgroup.procs") else ""


def own_below(top: str, controller: str = "") -> str:
    """As `own`, for a hierarchy that is mounted at `top`."""
    for row in read("/proc/self/cgroup").splitlines():
        _, controllers, path = row.split(":", 2)
        if controller in controllers.split(","):
            return (top + path).rstrip("/")
    return ""


@cache
def _home(in_vm: bool) -> str:
    """The parent of commands' cgroups: at the top in a VM, and within its limits on a host."""
    top, present = (ROOT, own()) if own() else (f"{ROOT}/cpu", own("cpu"))
    if not in_vm:
        return present if present != top and os.access(present, os.W_OK) else ""
    with suppress(OSError):
        if present:
            os.makedirs(f"{top}/vclust", exist_ok=True)
            with suppress(OSError):
                for parent in (top, f"{top}/vclust"):
                    write(f"{parent}/cgroup.subtree_control", "+cpu")
            return f"{top}/vclust"
    return ""


def create(cores: int, in_vm: bool) -> str:
    """Make a cgroup of that weight. Return its path, or nothing if none can be made."""
    if not (home := _home(in_vm)):
        return ""
    path = f"{home}/vclust-{os.urandom(6).hex()}"
    try:
        os.mkdir(path)
    except OSError:
        return ""
    for name, weight in (("cpu.weight", min(100 * cores, 10_000)), ("cpu.shares", 1024 * cores)):
        with suppress(OSError):
            write(f"{path}/{name}", str(weight))
            break
    return path


class Visit:
    """A block in which this process is in that cgroup of v2, so that a child starts there."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        if self._path:
            if "frozen 1" in read(f"{self._path}/cgroup.events"):  # as its parent is
                raise OSError("the agent would freeze there")
            self._home = own_below(ROOT) or ROOT
            write(f"{self._path}/cgroup.procs", "0")

    def __exit__(self, *_: object) -> None:
        for home in (self._home, ROOT) if self._path else ():
            with suppress(OSError):  # a command may have removed it meanwhile
                write(f"{home}/cgroup.procs", "0")
                break


def _with_inner(path: str) -> list[str]:
    """A cgroup and all within it, the innermost first. Its links count those directly within."""
    try:
        has_inner = os.stat(path).st_nlink > 2
    except OSError:
        return []
    return [inner for inner, _, _ in os.walk(path, topdown=False)] if has_inner else [path]


def members(path: str) -> list[int]:
    return [int(pid) for it in _with_inner(path) for pid in read(f"{it}/cgroup.procs").split()]


def cpu_seconds(path: str) -> float:
    """The CPU time that a cgroup has used. It is zero on v1."""
    fields = read(f"{path}/cpu.stat").split()
    return int(fields[1]) / 1e6 if fields[:1] == ["usage_usec"] else 0


def remove(path: str) -> None:
    for inner in _with_inner(path):
        with suppress(OSError):
            os.rmdir(inner)
