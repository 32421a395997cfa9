"""What vclust makes on first use: the `tiny` image, and the agent's runtime for other guests."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from ...config.settings import Settings
from ...model.errors import UsageError
from ...model.report import Reporter
from ...programs import lookup
from ...programs.catalogue import BUSYBOX
from ...system.debug_log import ignored
from ...system.files import digest, remove_tree
from ...system.package import PACKAGE
from ..cache import Cache, Contents
from .kernel import obtain_kernel


class Tiny(NamedTuple):
    kernel: str
    initramfs: str
    modules: str


def obtain_tiny(
    settings: Settings, chosen_kernel: str, reporter: Reporter, is_static: bool = False
) -> Tiny:
    """Find or make tiny's files. Only a static busybox runs in any container's root."""
    busybox = _static_busybox(settings, reporter) if is_static else find_busybox(settings)
    kernel = obtain_kernel(settings, chosen_kernel or settings.kernel, busybox, reporter)

    def build(work: Path) -> Contents:
        from .initramfs import write_initramfs

        reporter.notice("making the tiny image; this happens once")
        reporter.progress("packing busybox and the guest agent")
        write_initramfs(work / "initramfs", busybox, kernel.drivers)
        return Contents()

    key = _key([busybox, *map(str, kernel.drivers)])
    directory, _ = Cache(settings, "images").obtain(key, build, reporter)
    return Tiny(str(kernel.path), str(directory / "initramfs"), str(kernel.modules))


def obtain_runtime(settings: Settings, reporter: Reporter) -> str:
    """Find or make the disk from which a guest with cloud-init runs the agent."""

    def build(work: Path) -> Contents:
        from .initramfs import write_runtime

        reporter.progress("packing the guest agent")
        busybox = None
        with ignored(UsageError):
            busybox = find_busybox(settings)
        write_runtime(work / "runtime.iso", busybox)
        return Contents()

    directory, _ = Cache(settings, "images").obtain(f"runtime-{_key([])}", build, reporter)
    return str(directory / "runtime.iso")


def find_busybox(settings: Settings) -> str:
    return lookup.find_program(settings, BUSYBOX)


def _static_busybox(settings: Settings, reporter: Reporter) -> str:
    if lookup.is_static(own := find_busybox(settings)):
        return own

    def build(work: Path) -> Contents:
        from .packages import fetch_busybox

        (scratch := work / "scratch").mkdir()
        fetch_busybox(scratch, reporter).rename(work / "busybox")
        remove_tree(scratch)
        return Contents()

    return str(Cache(settings, "kernels").obtain("busybox", build, reporter)[0] / "busybox")


def _key(binaries: list[str]) -> str:
    """A key for the cache. It has no inodes, so that hosts with one system share an entry."""
    sources = [*sorted(PACKAGE.glob("guest/**/*.py")), *sorted(PACKAGE.glob("images/tiny/init*"))]
    stamps = [(it.st_size, it.st_mtime_ns) for it in map(os.stat, (sys.executable, *binaries))]
    return digest(sys.version, stamps, [source.read_text() for source in sources])
