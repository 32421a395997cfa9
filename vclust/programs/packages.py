"""Downloads the distribution's packages and unpacks them, without root. None of their code runs."""

import os
import shutil
import tarfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..model.errors import VclustError, os_errors_as
from ..model.measure import Measure
from ..model.report import Reporter
from ..system import spawn
from .catalogue import Program

DOWNLOAD_SECONDS = 3600
OFFLINE = (
    "If this host needs a proxy, set http_proxy and https_proxy. If it has no network, use a "
    "host that has, and that shares your home."
)
_LOOK_SECONDS = 0.25


class PackageManager(ABC):
    """It uses the machine's sources, keys and proxies, and writes only in `work`."""

    as_tar: tuple[str, ...]  # the command that turns a package on its stdin into a tar archive

    def __init__(self, work: Path, reporter: Reporter) -> None:
        self._work = work
        self._reporter = reporter

    @abstractmethod
    def package_of(self, program: Program) -> str | None:
        """The name of the package that has it, if the machine's sources have one."""

    @abstractmethod
    def download_with_needs(self, names: Sequence[str]) -> list[Path]:
        """Download and verify those, and all that they depend on, be it installed or not."""

    def unpack(
        self, packages: Sequence[Path], root: Path, is_wanted: Callable[[str], bool] = bool
    ) -> None:
        """`is_wanted` gets each path, as in `usr/bin/ssh`. No link leads out of `root`."""
        links: dict[str, str] = {}
        with os_errors_as(VclustError, f"cannot unpack packages in {root}"):
            meter = self._reporter.meter("unpacking", size_of(packages))
            for package in packages:
                links |= self._unpack_files(package, root, is_wanted)
                meter.add(package.stat().st_size)
            for name in links:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            for name, target in links.items():
                if not os.path.lexists(root / name):
                    (root / name).symlink_to(os.path.relpath(root / target, (root / name).parent))

    @contextmanager
    def _downloading(self, pattern: str, total: int | None = None) -> Iterator[None]:
        """Report how those files grow. Neither apt nor dnf tells a pipe of its progress."""
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(_LOOK_SECONDS):
                with suppress(FileNotFoundError):
                    done = size_of(self._work.glob(pattern))
                    self._reporter.measure(Measure("downloading", done, total))

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    def _unpack_files(
        self, package: Path, root: Path, is_wanted: Callable[[str], bool]
    ) -> dict[str, str]:
        """Return its links, each with its target within the root."""
        links, is_whole = {}, True
        with package.open("rb") as file:
            child = spawn.start(self.as_tar, stdin=file, stdout=spawn.PIPE, stderr=spawn.PIPE)
        with child:
            try:
                with tarfile.open(fileobj=child.stdout, mode="r|*") as archive:
                    for member in archive:
                        if not is_wanted(name := _within(member.name)):
                            continue
                        if member.issym():
                            links[name] = _within(os.path.dirname(name), member.linkname)
                        elif member.islnk():
                            links[name] = _within(member.linkname)
                        else:
                            _write(archive, member, root / name)
            except tarfile.TarError:
                is_whole = False
            said = child.communicate()[1]
        if child.returncode or not is_whole:
            raise VclustError(f"cannot unpack {package.name}{spawn.excerpt(said)}")
        return links


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _within(*parts: str) -> str:
    """A path without its first slash, and with no `..` in it."""
    return os.path.normpath(os.path.join("/", *parts)).lstrip("/")


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
    elif content := archive.extractfile(member):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(0o755 if member.mode & 0o100 else 0o644)
        os.utime(path, (path.stat().st_atime, member.mtime))
