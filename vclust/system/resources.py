"""The CPUs and the memory that this process may use."""

import os
import resource
from collections.abc import Collection, Iterator
from pathlib import Path

from ..model.cores import Core
from ..model.units import parse_numbers
from .debug_log import ignored

MAX_CPU_NUMBER = 1 << 16
_SYSTEM = Path("/sys/devices/system")


def allowed_cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)))


def allow_many_files() -> int:
    """Return how many."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    return min(most, 1 << 20)


def read_numbers(path: Path) -> tuple[int, ...]:
    """A list as the kernel writes it. Empty if the file is, or is not there."""
    try:
        text = path.read_text().strip()
    except FileNotFoundError:
        return ()
    return parse_numbers(text, MAX_CPU_NUMBER) if text else ()


def _node_of_each_cpu() -> dict[int, int]:
    return {
        cpu: int(path.parent.name.removeprefix("node"))
        for path in _SYSTEM.glob("node/node[0-9]*/cpulist")
        for cpu in read_numbers(path)
    }


def cores(allowed: Collection[int]) -> list[Core]:
    """The machine's cores in order, each with those of its threads that are `allowed`."""
    paths = _SYSTEM.glob("cpu/cpu[0-9]*/topology/thread_siblings_list")
    found = sorted({read_numbers(path) for path in paths} - {()})
    nodes, usable = _node_of_each_cpu(), set(allowed)
    return [
        Core(tuple(cpu for cpu in threads if cpu in usable), nodes.get(threads[0], 0))
        for threads in found or [(cpu,) for cpu in range(os.cpu_count() or 1)]
    ]


def memory_nodes(cpus: Collection[int]) -> tuple[int, ...]:
    """The nodes with memory that these CPUs are on. Empty if that would leave no node out."""
    with_memory = set(read_numbers(_SYSTEM / "node/has_memory"))
    if len(with_memory) < 2:
        return ()
    near = with_memory & {node for cpu, node in _node_of_each_cpu().items() if cpu in cpus}
    return tuple(sorted(near)) if near != with_memory else ()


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


def cgroup_of(pid: int | str, controller: str, root: Path = Path("/")) -> tuple[Path, Path] | None:
    """A hierarchy's mount point, and the process's place under it. No controller means v2."""
    try:
        memberships = os.fsdecode((root / f"proc/{pid}/cgroup").read_bytes()).split("\n")[:-1]
        mounts = (root / "proc/self/mountinfo").read_text(errors="replace").split("\n")[:-1]
    except OSError:
        return None
    for _, controllers, path in (membership.split(":", 2) for membership in memberships):
        if controller not in controllers.split(","):
            continue
        for fields in (mount.split(" ") for mount in mounts):
            kind, options = fields[-3], fields[-1].split(",")
            matches = (
                kind == "cgroup" and controller in options if controller else kind == "cgroup2"
            )
            if matches and Path(path).is_relative_to(fields[3]) and ".." not in Path(path).parts:
                return root / fields[4][1:], Path(path).relative_to(fields[3])
    return None
