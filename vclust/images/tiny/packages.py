"""Takes a kernel or a static busybox from the distribution's package, without root."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...programs.apt import Apt
from ...programs.catalogue import BUSYBOX

_META_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's, Ubuntu's
_KERNEL = re.compile("linux-(image|modules|binary)-[0-9]")


def fetch_kernel(work: Path, reporter: Reporter) -> Path:
    """Return the kernel file, which is unpacked in `work` with its modules."""
    advice = "Give one with --kernel, or as `kernel` in config.yaml."
    if not shutil.which("apt-get"):
        raise UsageError("this machine has no readable kernel in /boot or /lib/modules.", advice)
    try:
        apt = Apt(work, reporter)
        apt.unpack(apt.download(_kernel_packages(apt)), work)
    except VclustError as error:
        raise VclustError(
            f"this machine has no readable kernel, and none could be downloaded: {error}\n{advice}"
        ) from None
    for kernel in (*work.glob("boot/vmlinuz*"), *work.glob("usr/lib/modules/*/vmlinuz")):
        return kernel
    raise VclustError("the kernel package holds no kernel.", advice)


def fetch_busybox(work: Path, reporter: Reporter) -> Path:
    try:
        apt = Apt(work, reporter)
        apt.unpack(apt.download(BUSYBOX.debs), work)
    except VclustError as error:
        raise UsageError(
            f"a container needs a static busybox, and none could be downloaded: {error}",
            "Give one in VCLUST_BUSYBOX.",
        ) from None
    return next(work.glob("**/bin/busybox"))


def _kernel_packages(apt: Apt) -> list[str]:
    def kernels(packages: Sequence[str]) -> list[str]:
        return list(filter(_KERNEL.match, apt.dependencies(packages)))

    if not (images := kernels(_META_PACKAGES)[:1]):
        raise VclustError(f"apt knows none of {', '.join(_META_PACKAGES)}.")
    return [*images, *kernels(images)]
