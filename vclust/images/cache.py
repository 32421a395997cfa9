"""A cache of directories on storage that may be shared, and may have no locks."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..config.settings import Settings
from ..model.errors import VclustError
from ..model.report import Reporter
from ..system.debug_log import ignored
from ..system.directories import host_name, make_directory
from ..system.files import entries, locked, remove_tree, remove_trees
from ..system.records import read_record, write_record
from . import leases

# An entry that was used this recently may be about to boot, here or on another host. A VM that
# has started no longer needs it.
IN_USE_SECONDS = 600
KEPT_ENTRIES = 4
_BUILD_SECONDS = 1800
_RECORD = "entry.json"


class Contents(Struct):
    """The record of one entry. Only a kernel has a release and modules."""

    release: str = ""
    modules: tuple[str, ...] = ()  # in the order to load them
    modules_disk: str = ""
    files: tuple[tuple[str, tuple[int, int]], ...] = ()  # each with its size and time


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, int(found.st_mtime)


class Cache:
    def __init__(self, settings: Settings, kind: str) -> None:
        self._settings = settings
        self._kind = kind
        self._root = settings.cache_dir / kind
        self._scratch = self._root / f".build-{host_name()}"

    def find(self, key: str) -> tuple[Path, Contents] | None:
        """An entry and its record, if it is whole."""
        directory = self._root / key
        try:
            record = read_record(directory / _RECORD, Contents)
            if not record or any(_stamp(directory / name) != s for name, s in record.files):
                return None
        except FileNotFoundError:
            return None
        with ignored(OSError):
            os.utime(directory)
        return directory, record

    def obtain(
        self, key: str, build: Callable[[Path], Contents], reporter: Reporter
    ) -> tuple[Path, Contents]:
        """Find an entry, or let `build` fill a new one. Only a finished one is ever found."""
        if found := self.find(key):
            return found
        reporter.progress("waiting for another vclust to make the image")
        with self._locked():
            if not self.find(key):
                try:
                    self._build(key, build)
                except OSError as error:
                    raise VclustError(f"cannot make the image in {self._root}: {error}") from None
                finally:
                    remove_tree(self._scratch)
                self._trim(KEPT_ENTRIES)
        if found := self.find(key):
            return found
        raise VclustError(f"{self._root / key} vanished as soon as it was made.", "Try again.")

    def trim(self, keep: int, dry_run: bool = False) -> list[tuple[Path, int]]:
        """Remove all but the most recently used and jobs' own. Return what went, with its size."""
        with self._locked():
            return self._trim(keep, dry_run)

    def _locked(self) -> AbstractContextManager[None]:
        lock = self._settings.local("locks") / self._kind
        return locked(lock, _BUILD_SECONDS, "another vclust to make the image")

    def _build(self, key: str, build: Callable[[Path], Contents]) -> None:
        remove_tree(self._scratch)
        work = make_directory(self._scratch / os.urandom(6).hex())
        record = build(work)
        files = sorted(work.iterdir())
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        write_record(work / _RECORD, replace(record, files=[(p.name, _stamp(p)) for p in files]))
        if not self.find(key):  # else another host was quicker
            remove_tree(self._root / key)
            try:
                work.rename(self._root / key)
            except OSError:
                if not self.find(key):
                    raise

    def _trim(self, keep: int, dry_run: bool = False) -> list[tuple[Path, int]]:
        used = sorted((at for it, at in self._last_uses() if it.name[0] != "."), reverse=True)
        horizon = min([time.time() - IN_USE_SECONDS, *used[:keep]])
        spared = leases.ids_in_use(self._root) | {leases.DIRECTORY}
        doomed = (
            path
            for path, at in self._last_uses()  # anew, since a job may take one meanwhile
            if (at < horizon and path.name not in spared) or path == self._scratch
        )
        return remove_trees(doomed, dry_run)

    def _last_uses(self) -> Iterator[tuple[Path, float]]:
        for path in entries(self._root):
            with suppress(FileNotFoundError):  # another host trims too
                yield path, path.stat().st_mtime
