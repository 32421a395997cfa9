"""Packages on Debian and Ubuntu."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..model.errors import VclustError
from ..model.units import format_bytes
from ..system import spawn
from ..system.directories import make_directory
from .catalogue import Program
from .packages import DOWNLOAD_SECONDS, OFFLINE, PackageManager

# The machine's hooks are for its own lists. With an empty status, no package counts as installed.
_CONFIGURATION = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Update::Post-Invoke-Stats;
#clear Acquire::Languages;
Acquire::Languages "none";
APT::Install-Recommends "false";
APT::Install-Suggests "false";
Debug::NoLocking "true";
Dir::State::status "/dev/null";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"""


class Apt(PackageManager):
    """It has package lists of its own, as the machine's may be old, and only root renews those."""

    as_tar = ("dpkg-deb", "--fsys-tarfile", "-")
    _update_error = ""

    def package_of(self, program: Program) -> str | None:
        return next((name for name in program.debs if name in self._known), None)

    def dependencies(self, names: Sequence[str]) -> list[str]:
        """What those depend on themselves, as far as the sources have them."""
        if not (known := [name for name in names if name in self._known]):
            return []
        return re.findall(r"Depends: (\S+)", self._run("apt-cache", "depends", *known))

    def download_with_needs(self, names: Sequence[str]) -> list[Path]:
        return self.download(self.with_needs(names))

    def with_needs(self, names: Sequence[str], *options: str) -> list[str]:
        """Those packages, and the others that apt would install with them."""
        plan = self._plan(*options, "install", *names)
        return sorted({*names, *(file.partition("_")[0] for file in plan)})

    def download(self, names: Sequence[str]) -> list[Path]:
        sizes = self._plan("download", *names)
        if self._update_error:
            self._reporter.notice(f"going on without some package lists: {self._update_error}")
        what = names[0] if len(names) == 1 else f"{len(names)} packages"
        self._reporter.notice(f"downloading {what}, {format_bytes(sum(sizes.values()))}")
        try:
            with self._downloading("*.deb", sum(sizes.values())):
                self._run("apt-get", "-qq", "download", *names)
        except VclustError as error:
            raise VclustError(f"cannot download {what}: {error.message}", OFFLINE) from None
        return [self._work / file for file in sizes]

    def _plan(self, *arguments: str) -> dict[str, int]:
        """The files that a command would download, with their sizes."""
        listing = self._run("apt-get", "-qq", "--print-uris", *arguments)
        found = re.findall(r"^'.*' (\S+) (\d+)", listing, re.MULTILINE)
        return {file: int(size) for file, size in found}

    @cached_property
    def _known(self) -> set[str]:
        known = set(self._run("apt-cache", "pkgnames").split())
        if self._update_error and "libc6" not in known:  # the distribution's own list is lacking
            raise VclustError(f"cannot fetch the package lists: {self._update_error}", OFFLINE)
        return known

    @cached_property
    def _options(self) -> list[str]:
        """Options for apt's commands. The lists are fetched when these are first needed."""
        make_directory(self._work / "lists/partial")
        (self._work / "apt.conf").write_text(_CONFIGURATION)
        options = ["-c", str(self._work / "apt.conf"), f"-oDir::State::Lists={self._work}/lists"]
        options += [f"-oDir::Cache={self._work}", f"-oDir::Log={self._work}"]
        self._reporter.progress("fetching package lists")
        try:
            update = ["apt-get", *options, "-qq", "-oAPT::Update::Error-Mode=any", "update"]
            spawn.run(update, timeout=DOWNLOAD_SECONDS)
        except VclustError as error:  # many a machine has one source that is gone
            self._update_error = error.message
        return options

    def _run(self, program: str, *arguments: str) -> str:
        argv = [program, *self._options, *arguments]
        return spawn.run(argv, cwd=self._work, timeout=DOWNLOAD_SECONDS).decode(errors="replace")
