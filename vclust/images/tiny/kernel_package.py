"""Takes a kernel from the distribution's package, without root."""

import re
import shutil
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
        try:
            _download(work, [], reporter)
        except VclustError:
            # The machine's package lists may be missing or old, and only root can renew those.
            reporter.progress("fetching package lists")
            (work / "lists/partial").mkdir(parents=True)
            private = [f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}/lists"]
            spawn.run(["apt-get", *private, "-qq", "update"], timeout=_DOWNLOAD_SECONDS)
            _download(work, private, reporter)
    except VclustError as error:
        raise VclustError(
            f"this machine has no readable kernel, and none could be downloaded: {error}\n{advice}"
        ) from None
    reporter.progress("unpacking the kernel package")
    for package in work.glob("*.deb"):
        spawn.run(["dpkg-deb", "--extract", str(package), str(work)], timeout=_DOWNLOAD_SECONDS)
    for kernel in (*work.glob("boot/vmlinuz*"), *work.glob("usr/lib/modules/*/vmlinuz")):
        return kernel
    raise VclustError("the kernel package holds no kernel.", advice)


def _download(work: Path, options: list[str], reporter: Reporter) -> None:
    def dependencies(*packages: str) -> list[str]:
        listing = spawn.run(["apt-cache", *options, "depends", *packages]).decode()
        return re.findall(r"Depends: (linux-(?:image|modules|binary)-[0-9]\S+)", listing)

    images = dependencies(*_META_PACKAGES)[:1]
    if not images:
        raise VclustError(f"apt knows none of {', '.join(_META_PACKAGES)}.")
    reporter.progress(f"downloading {images[0]}")
    argv = ["apt-get", *options, "-qq", "download", *images, *dependencies(*images)]
    spawn.run(argv, cwd=work, timeout=_DOWNLOAD_SECONDS)
