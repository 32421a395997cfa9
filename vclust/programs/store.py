"""Where fetched programs are kept. That may be NFS without locks, and many hosts may use it.

Each fetch makes a bundle, which never changes. A link for each program names its bundle.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from ..config.settings import Settings
from ..model.errors import UsageError, VclustError, os_errors_as
from ..system.debug_log import ignored
from ..system.directories import host_name, make_directory
from ..system.files import entries, remove_tree, remove_trees, sync
from ..system.records import read_record, write_record
from .catalogue import Program

_RECORD = "bundle.json"
_KEPT_SECONDS = 30 * 86400  # after its last link has gone, as jobs on other hosts may still run it


class _Contents(Struct):
    packages: tuple[str, ...]  # their files' names, which have their releases
    sizes: dict[str, int]  # of all that is in the bundle


class Store:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.program_dir / os.uname().machine
        self._bundles = self.path / "bundles"
        self._new = self._bundles / f".new-{host_name()}"

    def has(self, program: Program) -> bool:
        return os.path.islink(self.path / program.name) and self._is_trusted()

    def bundle_of(self, program: Program) -> Path | None:
        if not self.has(program):
            return None
        bundle = self.path / os.readlink(self.path / program.name)
        return bundle if read_record(bundle / _RECORD, _Contents) else None

    def is_whole(self, bundle: Path) -> bool:
        """Whether it still has its files. Sites purge those that have not been read for long."""
        record = read_record(bundle / _RECORD, _Contents)
        return record is not None and record.sizes.items() <= _sizes(bundle).items()

    @contextmanager
    def new_bundle(self) -> Iterator[Path]:
        """An empty directory, which goes unless it is put to use. A host has one at a time."""
        if not self._is_trusted():
            raise UsageError(
                f"{self.path} is in another user's directory.",
                "Run this as that user, or set `program-dir` in config.yaml.",
            )
        try:
            with os_errors_as(VclustError, f"cannot write in {self.path}"):
                yield make_directory(self._new)
        finally:
            remove_tree(self._new)

    def put_to_use(self, new: Path, packages: list[str], programs: list[Program]) -> Path:
        """Have those programs run from a new bundle. Return where it is now."""
        for path in filter(Path.is_file, (new / name for name in _sizes(new))):
            sync(path)
        write_record(new / _RECORD, _Contents(tuple(packages), _sizes(new)))
        bundle = new.rename(self._bundles / os.urandom(6).hex())
        for program in programs:
            with ignored(OSError):
                os.utime(self.path / program.name)  # the bundle that it replaces is kept from now
            (link := bundle / "link").symlink_to(bundle.relative_to(self.path))
            link.replace(self.path / program.name)
        return bundle

    def tidy(self) -> None:
        """Trim, and remove this host's unfinished bundle. Nothing here may be fetching."""
        self.trim()
        if self._is_trusted():
            remove_tree(self._new)

    def trim(self, dry_run: bool = False) -> list[tuple[Path, int]]:
        """Remove the bundles that were replaced long ago. Return them with their sizes."""
        if not self._is_trusted():
            return []
        used = {self.path / os.readlink(it) for it in entries(self.path) if it.is_symlink()}
        unused, horizon = set(entries(self._bundles)) - used, time.time() - _KEPT_SECONDS
        return remove_trees((it for it in unused if it.stat().st_mtime < horizon), dry_run)

    def _is_trusted(self) -> bool:
        """Nobody runs what another user has fetched, nor does root with a user's HOME."""
        nearest = next(filter(os.path.exists, (self.path, *self.path.parents)))
        return nearest.stat().st_uid in (os.getuid(), 0)


def _sizes(bundle: Path) -> dict[str, int]:
    paths = (Path(parent, name) for parent, _, names in os.walk(bundle) for name in names)
    return {str(path.relative_to(bundle)): path.lstat().st_size for path in paths}
