"""What the guest's kernel says of itself and of its processes."""

import os
from contextlib import suppress

from .files import read


def kernel_version(release: str) -> tuple[int, ...]:
    """The first two numbers of a release, such as (6, 1) for `6.1.0-18-amd64`."""
    numbers = release.replace("-", ".").split(".")[:2]
    return tuple(int(number) if number.isdecimal() else 0 for number in numbers)


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def stat_of(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none if the process does not live."""
    with suppress(OSError):
        fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if fields and fields[0] not in "ZX":
            return fields
    return []


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    try:
        fd = os.open("/proc/vmstat", os.O_RDONLY)
    except OSError:
        return 0
    try:
        return int(os.pread(fd, 1 << 14, 0).partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
    finally:
        os.close(fd)
