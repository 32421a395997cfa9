"""What builds keep for later builds: the layers after each step, and trees of files.

A record for each key names files that never change. They lie in the user's repository, so that an
image and the cache share them as hard links. A build links what it gets into a directory of its
own. So anything may be removed at any time, and nothing needs a lock.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from ..config.settings import Settings
from ..system.directories import make_directory
from ..system.files import digest, entries
from ..system.records import Stored
from . import blobs

MAX_BYTES = 10 << 30  # beyond what images hold anyway
MAX_DAYS = 30
_WRITING_SECONDS = 600  # in which a new file may be about to get its record


class BuildCache:
    def __init__(self, settings: Settings) -> None:
        self._repository = settings.image_dir
        self.root = settings.image_dir / ".build"
        self.files = self.root / "files"

    def get(self, key: str, directory: Path) -> list[Path] | None:
        """Put an entry's files in the directory, if all are there. Return their new paths."""
        names = self._names(record := self._record(key))
        with suppress(OSError):
            for name in names:
                _link(self.files / name, directory)
            os.utime(record.path)
            return [directory / name for name in names] or None
        return None

    def put(self, key: str, paths: list[Path]) -> None:
        for path in paths:
            _link(path, make_directory(self.files))
        make_directory(self.root / "keys")
        self._record(key).write([path.name for path in paths])

    def checksums(self, directory: str) -> Stored[dict[str, str]]:
        """The checksums of the files that the last build took from that directory."""
        return Stored(self.root / "contexts" / digest(directory), "checksums", dict[str, str])

    def trim(self, everything: bool = False, dry_run: bool = False) -> int | None:
        """Remove what is old, or past the limit. Return the bytes freed, if anything goes."""
        files, now = dict(_listing(self.files)), time.time()
        oldest = float("inf") if everything else now - MAX_DAYS * 86400
        in_images = {path.name for path in self._repository.glob("[!.]*/*/*.qcow2")}
        sizes = {it.name: 512 * files[it].st_blocks for it in files if it.name not in in_images}
        doomed = [path for path, it in _listing(self.root / "contexts") if it.st_mtime < oldest]
        kept, dropped, room = set[str](), set[str](), MAX_BYTES
        keys = sorted(_listing(self.root / "keys"), key=lambda row: -row[1].st_mtime)
        for path, status in keys:
            names = set(self._names(self._record(path.name)))
            needed = sum(sizes.get(name, 0) for name in names - kept)
            if status.st_mtime >= oldest and needed <= room:
                kept, room = kept | names, room - needed
            else:
                doomed.append(path)
                dropped |= names
        for path, status in files.items():
            is_stray = everything or now - status.st_ctime > _WRITING_SECONDS
            if path.name not in kept and (is_stray or path.name in dropped):
                doomed.append(path)
        for path in () if dry_run else doomed:
            path.unlink(missing_ok=True)
        return sum(sizes.get(path.name, 0) for path in doomed) if doomed else None

    def _record(self, key: str) -> Stored[list[str]]:
        return Stored(self.root / "keys" / key, "files", list[str])

    @staticmethod
    def _names(record: Stored[list[str]]) -> list[str]:
        names = record.read() or []
        return names if all(re.fullmatch(blobs.NAME, name) for name in names) else []


def _link(path: Path, directory: Path) -> None:
    """Without hard links, it is a copy."""
    if not (directory / path.name).exists():
        with closing(blobs.Held(str(path))) as held:
            held.keep(directory, blobs.Progress())


def _listing(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Its files, other than the temporary ones that a build is writing."""
    for path in entries(directory):
        with suppress(FileNotFoundError):  # another build trims too
            status = path.stat()
            if not path.name.startswith(".") or time.time() - status.st_mtime > _WRITING_SECONDS:
                yield path, status
