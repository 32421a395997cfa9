"""Packages on the RHEL family."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..model.errors import VclustError
from ..model.units import format_bytes
from ..system import spawn
from ..system.directories import make_directory
from .catalogue import PROGRAMS, Program
from .packages import DOWNLOAD_SECONDS, OFFLINE, PackageManager, size_of


class Dnf(PackageManager):
    as_tar = ("rpm2archive", "-")

    def package_of(self, program: Program) -> str | None:
        return next((name for name in program.rpms if name in self._known), None)

    def download_with_needs(self, names: Sequence[str]) -> list[Path]:
        place = make_directory(self._work / "packages")
        with self._downloading("packages/*.rpm"):
            self._run(
                ["download", "--resolve", "--alldeps", f"--destdir={place}", *names],
                f"`dnf download` is in dnf-plugins-core. {OFFLINE}",
            )
        packages = sorted(place.glob("*.rpm"))
        size = format_bytes(size_of(packages))
        self._reporter.notice(f"downloaded {len(packages)} packages, {size}")
        for package in packages:
            _verify(package)
        return packages

    @cached_property
    def _known(self) -> list[str]:
        self._reporter.progress("fetching package lists")
        names = (name for program in PROGRAMS for name in program.rpms)
        query = ["repoquery", "--queryformat=%{name}\\n", *names]
        return self._run(query, OFFLINE).split()

    def _run(self, arguments: list[str], hint: str) -> str:
        options = [f"--setopt={it}={self._work}" for it in ("cachedir", "logdir", "persistdir")]
        argv = ["dnf", "--quiet", "--setopt=install_weak_deps=False", *options, *arguments]
        try:
            return spawn.run(argv, timeout=DOWNLOAD_SECONDS).decode(errors="replace")
        except VclustError as error:
            raise VclustError(f"cannot download packages: {error.message}", hint) from None


def _verify(package: Path) -> None:
    """`dnf download` checks no signature. By default rpm would pass a package that has none."""
    try:
        spawn.run(["rpmkeys", "--define", "_pkgverify_level all", "--checksig", str(package)])
    except VclustError:
        raise VclustError(
            f"{package.name} is not signed with a key that this machine's rpm trusts.",
            "An admin can import its repository's key with `rpmkeys --import`.",
        ) from None
