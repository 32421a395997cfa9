"""This host's sockets, its memory nodes and its huge pages, as the kernel lists them."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from .debug_log import ignored
from .topology import read_numbers

_SYSTEM = Path("/sys/devices/system")
_STATUS = Path("/proc/self/status")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_SET_MEMPOLICY, _MPOL_PREFERRED, _MPOL_INTERLEAVE = 238, 1, 3  # VMs need x86-64


def socket_of(cpu: int) -> int:
    with ignored(OSError):
        return int((_SYSTEM / f"cpu/cpu{cpu}/topology/physical_package_id").read_text())
    return 0


def usable_nodes() -> dict[int, int]:
    """The MiB of each node that has memory which this process's cpuset allows."""
    sizes = {}
    with ignored(OSError):
        status = _STATUS.read_text(errors="replace")
        allowed = re.search(r"^Mems_allowed:\s*(\S+)", status, re.MULTILINE)
        mask = int(allowed[1].replace(",", ""), 16) if allowed else -1
        for node in read_numbers(_SYSTEM / "node/has_memory"):
            text = (_SYSTEM / f"node/node{node}/meminfo").read_text()
            if mask >> node & 1 and (size := int(text.partition("MemTotal:")[2].split()[0]) >> 10):
                sizes[node] = size
    return sizes


def node_distances() -> dict[int, dict[int, int]]:
    """How far each node is from each. A node is 10 from itself."""
    online = read_numbers(_SYSTEM / "node/online")
    rows = ((_SYSTEM / f"node/node{node}/distance").read_text().split() for node in online)
    return {
        node: dict(zip(online, map(int, row), strict=False))
        for node, row in zip(online, rows, strict=True)
    }


def offers_huge_pages() -> bool:
    """Whether anonymous memory gets transparent huge pages when it asks, as QEMU's does."""
    with ignored(OSError):
        return "[never]" not in _HUGE_PAGES.read_text()
    return False


def settler(cpus: Collection[int], nodes: Collection[int]) -> Callable[[], None]:
    """A function for a new process. It keeps to those CPUs, and prefers those nodes' memory.

    Memory comes from other nodes when these are full, and if the kernel refuses the policy.
    """
    import ctypes

    mask, long = sum(1 << node for node in nodes).to_bytes(128, "little"), ctypes.c_long
    mode = _MPOL_INTERLEAVE if len(nodes) > 1 else _MPOL_PREFERRED
    syscall = ctypes.CDLL(None).syscall

    def settle() -> None:
        if cpus:
            os.sched_setaffinity(0, cpus)
        if nodes:
            syscall(long(_SET_MEMPOLICY), long(mode), mask, long(8 * len(mask)))

    return settle
