"""This host's cores, memory nodes and cgroup hierarchies, as the kernel lists them."""

import os
from collections.abc import Collection
from pathlib import Path

from ...model.hosts.cores import Core

_SYSTEM = Path("/sys/devices/system")


def read_numbers(path: Path) -> tuple[int, ...]:
    """Read a list such as `0-3,8` from one of the kernel's files. Empty if there is none."""
    try:
        text = path.read_text().strip()
    except FileNotFoundError:
        return ()
    spans = (part.split("-") for part in text.split(",") if part)
    return tuple(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))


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
