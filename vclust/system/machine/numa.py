"""This host's sockets, its memory nodes and its huge pages, as the kernel lists them."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ..debug_log import ignored
from .topology import read_numbers

_SYSTEM = Path("/sys/devices/system")
_STATUS = Path("/proc/self/status")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_PREFERRED, _MPOL_BIND, _MPOL_INTERLEAVE = 1, 2, 3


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


def placer(
    cpus: Collection[int], nodes: Collection[int], is_strict: bool = False
) -> Callable[[], None]:
    """A function for a new process, which keeps it to those CPUs and to those nodes' memory.

    Memory comes from other nodes if the kernel refuses the policy, and without `is_strict` also
    when these are full.
    """
    import ctypes

    mask, long = sum(1 << node for node in nodes).to_bytes(128, "little"), ctypes.c_long
    preference = _MPOL_INTERLEAVE if len(nodes) > 1 else _MPOL_PREFERRED
    mode = _MPOL_BIND if is_strict else preference
    syscall, number = ctypes.CDLL(None).syscall, _SET_MEMPOLICY.get(os.uname().machine)

    def place() -> None:
        if cpus:
            os.sched_setaffinity(0, cpus)
        if nodes and number:
            syscall(long(number), long(mode), mask, long(8 * len(mask)))

    return place
