"""Fills freed memory with zeros, which QEMU leaves out of a checkpoint.

The kernel hands out the pages that were freed last, before any that it has never used. So it is
enough to take as much as cannot be zeros already.
"""

import mmap

from ..files import read, write

_PIECE = 16 << 20
_MADV_FREE = 8


def zero(zeros: int) -> None:
    """`zeros` is how many bytes of the VM's memory are zero, as its host estimates."""
    write("/proc/self/oom_score_adj", "1000")
    total, free = _amounts()
    reserve, pieces = max(2 * _PIECE, total // 50), []  # below it, the kernel would drop its caches
    for _ in range((free - zeros) * 9 // 8 // _PIECE):  # some of those zeros are in use
        if _amounts()[1] - _PIECE < reserve:
            break
        pieces.append(piece := mmap.mmap(-1, _PIECE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        piece.madvise(_MADV_FREE)  # a program that needs the memory meanwhile gets it


def _amounts() -> tuple[int, int]:
    """The memory that the kernel has, and how much of that is free."""
    words = read("/proc/meminfo").split(None, 5)
    return int(words[1]) << 10, int(words[4]) << 10
