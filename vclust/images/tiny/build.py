"""What vclust makes on first use: the `tiny` image, and the agent's runtime for other guests."""

import os
import sys
from pathlib import Path
from typing import Any

from ...config.settings import Settings
from ...model.errors import UsageError
from ...model.report import Reporter
from ...system import spawn
from ...system.debug_log import ignored
from ...system.directories import PACKAGE
from ...system.files import digest
from ...vm.spec import VmSpec
from ..cache import Cache
from .kernel import obtain_kernel


def completed(settings: Settings, design: VmSpec, reporter: Reporter) -> VmSpec:
    """With its files from the cache, unless those that it names are on this host too."""
    if not design.is_cached or all(map(os.path.exists, design.made_files)):
        return design
    if design.layers:
        return design._replace(runtime=_obtain_runtime(settings, reporter))
    kernel, initramfs = obtain_tiny(settings, design.chosen_kernel, reporter)
    return design._replace(kernel=kernel, initramfs=initramfs)


def obtain_tiny(settings: Settings, chosen_kernel: str, reporter: Reporter) -> tuple[str, str]:
    """Its kernel and its initramfs."""
    busybox = find_busybox(settings)
    kernel = obtain_kernel(settings, chosen_kernel or settings.kernel, reporter)

    def build(work: Path) -> dict[str, Any]:
        from .initramfs import write_initramfs

        reporter.notice("making the tiny image; this happens once")
        reporter.progress("packing busybox and the guest agent")
        write_initramfs(work / "initramfs", busybox, kernel.modules)
        return {}

    key = _key([busybox, *map(str, kernel.modules)])
    directory, _ = Cache(settings, "images").obtain(key, build, reporter)
    return str(kernel.path), str(directory / "initramfs")


def _obtain_runtime(settings: Settings, reporter: Reporter) -> str:
    def build(work: Path) -> dict[str, Any]:
        from .initramfs import write_runtime

        reporter.progress("packing the guest agent")
        busybox = None
        with ignored(UsageError):
            busybox = find_busybox(settings)
        write_runtime(work / "runtime.iso", busybox)
        return {}

    directory, _ = Cache(settings, "images").obtain(f"runtime-{_key([])}", build, reporter)
    return str(directory / "runtime.iso")


def find_busybox(settings: Settings) -> str:
    return spawn.find_program(settings.busybox, ["busybox"], "busybox", "busybox")


def _key(binaries: list[str]) -> str:
    """Of sizes and times, not inodes: hosts that share a home and a system share the entry."""
    sources = [*sorted(PACKAGE.glob("guest/**/*.py")), *sorted(PACKAGE.glob("images/tiny/*.sh"))]
    stamps = [(it.st_size, it.st_mtime_ns) for it in map(os.stat, (sys.executable, *binaries))]
    return digest(sys.version, stamps, [source.read_text() for source in sources])
