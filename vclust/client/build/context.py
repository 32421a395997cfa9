"""The directory that a build copies from, without what its .dockerignore hides."""

import os
import stat
import time
from collections.abc import Iterator
from functools import cache

from e2b_dockerfile_utils import PatternMatcher

from ...config.encoding import encode
from ...guest.building.orders import Selection
from ...guest.building.trees import Entry, Found, Tree
from ...images import blobs
from ...images.build_cache import BuildCache
from ...model.errors import UsageError
from ...model.text import printable, quoted
from .dockerfile import read_text

_SETTLED_SECONDS = 2  # a file that is younger may change again, and keep its times


class Context(Tree):
    def __init__(self, directory: str, dockerfile: str, cache_of_steps: BuildCache) -> None:
        """`dockerfile` is the path of one that may have an ignore file of its own."""
        super().__init__(os.path.realpath(directory).rstrip("/"))
        self._shown = directory
        own = [f"{dockerfile}.dockerignore"] if dockerfile else []
        files = filter(os.path.exists, [*own, os.path.join(directory, ".dockerignore")])
        self._ignore_file = os.path.normpath(path) if (path := next(files, "")) else ""
        lines = read_text(path, self._ignore_file).split("\n") if path else []
        self._matcher = matcher_of([*map(_as_path, lines)], self._ignore_file)
        self._is_hidden = cache(self._matcher.matches if lines else lambda path: False)
        self._stored = cache_of_steps.checksums(self.root)
        self._known = self._stored.read() or {}
        self._checksums: dict[str, str] = {}  # of this build's files, by their stamps
        self._settled: dict[str, str] = {}

    def select(self, selection: Selection) -> Iterator[Found]:
        """A VM's names are UTF-8, whatever this host's locale is."""
        patterns = tuple(map(_as_path, selection.patterns))
        for found in super().select(selection._replace(patterns=patterns)):
            entry = found.entry
            if not (entry.path + entry.target + entry.source).isascii():
                path, target, source = map(_as_text, (entry.path, entry.target, entry.source))
                entry = entry._replace(path=path, target=target, source=source)
            yield Found(entry, found.place, found.status)

    def is_hidden(self, path: str) -> bool:
        return self._is_hidden(path)

    def may_show_below(self, path: str) -> bool:
        return self._matcher.may_match_under(path)

    def missing(self, pattern: str) -> Exception:
        path = os.path.normpath("/" + pattern).lstrip("/")
        if os.path.lexists(f"{self.root}/{path}") and self.is_hidden(path):
            return UsageError(f"{self._ignore_file} leaves {quoted(pattern)} out.")
        is_outside = pattern.startswith(("..", "/")) or os.path.islink(f"{self.root}/{path}")
        hint = "A build cannot reach outside its directory." if is_outside else ""
        return UsageError(f"there is no {quoted(pattern)} in {quoted(self._shown)}.", hint)

    def describe(self, path: str, place: str, status: os.stat_result) -> Entry:
        entry = super().describe(path, place, status)._replace(uid=0, gid=0)
        return entry._replace(mode=stat.S_IFDIR | 0o755) if place == f"{self.root}/" else entry

    def attributes(self, place: str) -> dict[str, str]:
        return {}  # those of a user's files are about this host

    def checksum(self, found: Found) -> str:
        """That of a file's content, which is read only if the file may have changed."""
        status = found.status
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        stamp += f" {found.place[len(self.root) :]}"
        if stamp not in self._checksums:
            is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
            self._checksums[stamp] = self._known.get(stamp) or blobs.checksum(found.place)
            if is_settled:
                self._settled[stamp] = self._checksums[stamp]
        return self._checksums[stamp]

    def remember_checksums(self) -> None:
        if not self._settled.keys() <= self._known.keys():
            self._stored.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._stored.write(self._settled, durable=False)


def _as_path(text: str) -> str:
    return os.fsdecode(encode(text))


def _as_text(path: str) -> str:
    return os.fsencode(path).decode(errors="surrogateescape")


def matcher_of(patterns: list[str], name: str = "") -> PatternMatcher:
    """Errors give the line in the file `name`, if there is one."""
    for number, pattern in enumerate(patterns, 1):
        try:
            PatternMatcher([pattern])
        except ValueError:
            place = f"{name}:{number}: " if name else ""
            raise UsageError(f"{place}{printable(quoted(pattern))} is not a pattern.") from None
    return PatternMatcher(patterns)
