"""What the guest's kernel says of itself."""

import os


def kernel_version(release: str) -> tuple[int, ...]:
    """The first two numbers of a release, such as (6, 1) for `6.1.0-18-amd64`."""
    numbers = release.replace("-", ".").split(".")[:2]
    return tuple(int(number) if number.isdecimal() else 0 for number in numbers)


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
