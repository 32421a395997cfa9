"""Holds the guest's processes still, which they cannot notice. It needs Linux 5.2."""

import os
import select
import time
from contextlib import suppress

from ..files import read, write
from ..kernel import stat_of
from ..processes import cgroups
from ..programs import run

_NOTES = "/dev/.vclust-frozen"  # /run may be read-only
_SPARE = "/dev/.vclust-cgroup"
_CANNOT = "its kernel cannot hold processes still while shares are unmounted. Unmount them first"
_SECONDS = 5
_PF_KTHREAD = 0x200000


def freeze() -> None:
    """Freeze all processes but this and the agent. Others in their cgroup move below it."""
    root, own = _places()
    held, groups = f"{own}/vclust-held", list[str]()
    os.makedirs(held, exist_ok=True)
    if not os.path.exists(f"{held}/cgroup.freeze"):
        os.rmdir(held)
        raise OSError(_CANNOT)
    path = own
    while len(path) >= len(root):
        found = (entry.path for entry in os.scandir(path) if entry.is_dir())
        groups += (it for it in found if not f"{own}/".startswith(f"{it}/"))
        path = os.path.dirname(path)
    groups = [group for group in groups if read(f"{group}/cgroup.freeze") == "0\n"]
    write(_NOTES, "".join(f"{group}\n" for group in groups))
    _set(groups, "1")
    _move(own, held)
    deadline = time.monotonic() + _SECONDS
    for group in groups:
        _await_frozen(group, deadline)


def thaw() -> None:
    if groups := read(_NOTES).splitlines():
        own = _places()[1]
        _move(f"{own}/vclust-held", own)
        _set(groups, "0")
        write(_NOTES, "")
        with suppress(OSError):
            os.rmdir(f"{own}/vclust-held")


def _places() -> tuple[str, str]:
    """The top of cgroup v2, and this process's cgroup. A guest on v1 gets v2 mounted beside it."""
    if own := cgroups.own():
        return cgroups.ROOT, own
    os.makedirs(_SPARE, exist_ok=True)
    if not os.path.exists(f"{_SPARE}/cgroup.procs") and run("mount", "-t", "cgroup2", "v2", _SPARE):
        raise OSError(_CANNOT)
    return _SPARE, cgroups.own_below(_SPARE)


def _await_frozen(group: str, deadline: float) -> None:
    """Wait until a cgroup is frozen. The kernel wakes a poll of its events on each change."""
    with suppress(OSError), open(f"{group}/cgroup.events", "rb", buffering=0) as events:
        changes = select.poll()
        changes.register(events, select.POLLPRI)
        while b"frozen 0" in os.pread(events.fileno(), 4096, 0):
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            changes.poll(1000 * seconds)


def _set(groups: list[str], value: str) -> None:
    for group in groups:
        with suppress(OSError):
            write(f"{group}/cgroup.freeze", value)


def _move(source: str, target: str) -> None:
    """Move all other processes to another cgroup, repeatedly, since one may fork meanwhile."""
    tried = {str(os.getpid()), str(os.getppid())}
    while pids := set(read(f"{source}/cgroup.procs").split()) - tried:
        tried |= pids
        for pid in pids:
            with suppress(OSError):
                if not _is_kernel_thread(pid):
                    write(f"{target}/cgroup.procs", pid)


def _is_kernel_thread(pid: str) -> bool:
    """Whether it is a kernel thread, which never freezes, and so must not be moved."""
    fields = stat_of(int(pid))
    return bool(fields and int(fields[6]) & _PF_KTHREAD)
