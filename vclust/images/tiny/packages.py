"""Takes a kernel or a static busybox from the distribution's package, without root."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...system import spawn

_META_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's, Ubuntu's
_DOWNLOAD_SECONDS = 1200


def fetch_kernel(work: Path, reporter: Reporter) -> Path:
    """Return the kernel file, which is unpacked in `work` with its modules."""
    advice = "Give one with --kernel, or as `kernel` in config.yaml."
    if not shutil.which("apt-get"):
        raise UsageError("this machine has no readable kernel in /boot or /lib/modules.", advice)
    try:
        _unpack(work, _kernel_packages, reporter)
    except VclustError as error:
        raise VclustError(
            f"this machine has no readable kernel, and none could be downloaded: {error}\n{advice}"
        ) from None
    for kernel in (*work.glob("boot/vmlinuz*"), *work.glob("usr/lib/modules/*/vmlinuz")):
        return kernel
    raise VclustError("the kernel package holds no kernel.", advice)


def fetch_busybox(work: Path, reporter: Reporter) -> Path:
    try:
        _unpack(work, lambda _: ["busybox-static"], reporter)
    except VclustError as error:
        raise UsageError(
            f"a container needs a static busybox, and none could be downloaded: {error}",
            "Give one in VCLUST_BUSYBOX.",
        ) from None
    return next(work.glob("**/bin/busybox"))


def _unpack(work: Path, choose: Callable[[list[str]], list[str]], reporter: Reporter) -> None:
    """`choose` names the packages, given the options for apt."""

    def download(*options: str) -> None:
        packages = choose([*options])
        reporter.progress(f"downloading {packages[0]}")
        argv = ["apt-get", *options, "-qq", "download", *packages]
        spawn.run(argv, cwd=work, timeout=_DOWNLOAD_SECONDS)

    try:
        download()
    except VclustError:
        # The machine's package lists may be missing or old, and only root can renew those.
        reporter.progress("fetching package lists")
        (work / "lists/partial").mkdir(parents=True)
        private = [f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}/lists"]
        spawn.run(["apt-get", *private, "-qq", "update"], timeout=_DOWNLOAD_SECONDS)
        download(*private)
    for package in work.glob("*.deb"):
        reporter.progress(f"unpacking {package.name}")
        spawn.run(["dpkg-deb", "--extract", str(package), str(work)], timeout=_DOWNLOAD_SECONDS)


def _kernel_packages(options: list[str]) -> list[str]:
    def dependencies(*packages: str) -> list[str]:
        listing = spawn.run(["apt-cache", *options, "depends", *packages]).decode()
        return re.findall(r"Depends: (linux-(?:image|modules|binary)-[0-9]\S+)", listing)

    if not (images := dependencies(*_META_PACKAGES)[:1]):
        raise VclustError(f"apt knows none of {', '.join(_META_PACKAGES)}.")
    return [*images, *dependencies(*images)]
