"""Takes a kernel from the distribution's package, without root."""

import re
import shutil
import tarfile
from pathlib import Path

from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...system import spawn

_META_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's, Ubuntu's
# The kernel, and the directories that hold the guest's drivers and what those depend on.
_WANTED = re.compile(
    r"(.*/vmlinuz[^/]*|.*/kernel/(drivers/(virtio|char|net)|net/(9p|core)"
    r"|fs/(9p|netfs|fscache|fuse)|lib|lib/dim)/[^/]+\.ko[^/]*)"
)
_DOWNLOAD_SECONDS = 1200


def fetch_kernel(work: Path, reporter: Reporter) -> Path:
    """Return the kernel file, in `work` with its modules."""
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
        _unpack(package, work)
    for kernel in work.glob("vmlinuz*"):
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


def _unpack(package: Path, work: Path) -> None:
    with spawn.start(["dpkg-deb", "--fsys-tarfile", str(package)], stdout=spawn.PIPE) as unpacker:
        try:
            with tarfile.open(fileobj=unpacker.stdout, mode="r|", bufsize=1 << 16) as archive:
                for member in archive:
                    if member.isfile() and _WANTED.fullmatch(member.name):
                        content = archive.extractfile(member)
                        assert content
                        (work / Path(member.name).name).write_bytes(content.read())
        except tarfile.TarError as error:
            raise VclustError(f"cannot unpack {package.name}: {error}.") from None
        finally:
            unpacker.kill()
