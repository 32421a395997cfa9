"""The CPUs and the memory that this process may use."""

import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..debug_log import ignored
from .topology import cgroup_of

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt


def allowed_cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)))


def allow_many_files() -> int:
    """Raise the limit on open files as far as it goes, and return it."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    return min(most, 1 << 20)


def cpu_description() -> dict[str, str]:
    description = {}
    with open("/proc/cpuinfo") as file:
        for row in file:
            if not row.strip():
                break
            name, _, value = row.partition(":")
            description[name.strip()] = value.strip()
    return description


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def available_memory(promised: int) -> int:
    """MiB that can be had without swapping or passing a cgroup's limit."""
    import psutil

    memory = psutil.virtual_memory()
    return max(0, min(memory.available, memory.total - (promised << 20), *cgroup_headroom()) >> 20)


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Bytes left under each memory limit above this process. File cache counts as free."""
    for directory in _memory_cgroups(root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with ignored(OSError, ValueError):  # the other version's file, or "max"
                limit = int((directory / limit_file).read_text())
                used = int((directory / usage_file).read_text())
                for row in (directory / "memory.stat").read_text().splitlines():
                    name, value = row.split()
                    if name in (f"{prefix}active_file", f"{prefix}inactive_file"):
                        used -= int(value)
                yield max(0, limit - used)


def _memory_cgroups(root: Path) -> Iterator[Path]:
    for controller in ("memory", ""):
        if found := cgroup_of("self", controller, root):
            mount, inner = found
            yield from (mount / step for step in (inner, *inner.parents))


@cache
def keep_freed_memory() -> None:
    """Have glibc use freed buffers again. It would map each large one anew, page by page."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
