"""Names the resource limit behind a failure, which its errno does not."""

import os
import re
import resource

from ...model.errors import UsageError
from ...model.units import format_bytes
from ..debug_log import ignored

_NO_MEMORY = (
    "Cannot allocate memory|MemoryError|failed to map segment|failed to reserve|bad_alloc"
    "|runtime: out of memory|Failed to allocate"
)
_NO_THREAD = (
    "Resource temporarily unavailable|can't start new thread|failed to create new OS thread"
    "|Cannot fork"
)
# What the system, Python, Go and QEMU say on meeting each, and ulimit's option for it.
_LIMITS = (
    (resource.RLIMIT_NOFILE, "Too many open files", "n", "{} open files"),
    (resource.RLIMIT_NPROC, _NO_THREAD, "u", "{} processes and threads"),
    (resource.RLIMIT_AS, f"{_NO_MEMORY}|{_NO_THREAD}", "v", "{} of address space"),
    (resource.RLIMIT_DATA, f"{_NO_MEMORY}|{_NO_THREAD}", "d", "{} of data"),
    (resource.RLIMIT_FSIZE, "File too large|File size limit exceeded", "f", "{} in a file"),
    (resource.RLIMIT_CPU, "CPU time limit exceeded|killed by signal 9 ", "t", "{} s of CPU time"),
)


def named(text: str) -> str:
    """Add to a failure's message the limits that are set here and can have caused it."""
    found = []
    for kind, signs, option, words in _LIMITS:
        most = resource.getrlimit(kind)[0]
        if most != resource.RLIM_INFINITY and re.search(signs, text, re.IGNORECASE):
            amount = format_bytes(most) if option in "vdf" else most
            found.append(f"{words.format(amount)} (ulimit -{option})")
    if not found or "(ulimit -" in text:
        return text
    return f"{text}\nThis host limits you to {' and '.join(found)}."


def too_low() -> list[str]:
    """The limits that are set here below what a small job needs."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the soft one is raised
    low = [f"{files} open files (ulimit -n)"] if 0 <= files < 256 else []
    if 0 <= (threads := resource.getrlimit(resource.RLIMIT_NPROC)[0]) < 128:
        low.append(f"{threads} processes and threads (ulimit -u)")
    if 0 <= (space := resource.getrlimit(resource.RLIMIT_AS)[0]) < 8_000_000 << 10:
        low.append(f"{format_bytes(space)} of address space (ulimit -v)")
    return low


def check_threads(needed: int) -> None:
    """Refuse to go on if that many threads cannot be started, since gRPC would then abort."""
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if most == resource.RLIM_INFINITY or not os.getuid() or most > _threads_on_host() + needed:
        return
    import psutil

    used = 0
    for process in psutil.process_iter():
        with ignored(psutil.Error):
            used += process.num_threads() if process.uids().real == os.getuid() else 0
    if used + needed > most:
        raise UsageError(
            f"this needs about {needed} more processes and threads.",
            f"You have {used}, and this host limits you to {most} (ulimit -u).",
        )


def _threads_on_host() -> int:
    """Count the host's threads, which is far quicker than to count one user's."""
    with open("/proc/loadavg") as file:
        return int(file.read().split()[3].partition("/")[2])
