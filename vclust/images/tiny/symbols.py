"""Finds the vmlinux that has a kernel's symbols."""

import mmap
from functools import cache
from pathlib import Path

from ...system.debug_log import ignored
from . import bzimage
from .build_tree import BZIMAGE

# Where distributions' packages of debug information have it.
_INSTALLED = ("/usr/lib/debug/boot/vmlinux-{}", "/usr/lib/debug/lib/modules/{}/vmlinux")


@cache
def find_symbols(kernel: Path) -> Path | None:
    """`kernel` is a build tree, or a file that QEMU boots."""
    if kernel.match(BZIMAGE):
        kernel = kernel.parents[BZIMAGE.count("/")]
    places = [kernel / "vmlinux"]
    with (
        ignored(OSError, ValueError),
        kernel.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image,
    ):
        # The names of an ELF file's sections are at its end.
        if image[:4] == b"\x7fELF" and image.rfind(b"\0.symtab\0", -(1 << 20)) >= 0:
            return kernel
        if bzimage.is_kernel(image):
            places = [Path(it.format(bzimage.release(image))) for it in _INSTALLED]
    with ignored(OSError):
        return next(filter(Path.is_file, places), None)
    return None
