"""Trees of files as a stream, on both sides of a build's VM.

Each entry is a line of JSON, and then a regular file's data. tar would need a module that is slow
under emulation, or busybox, which drops extended attributes.
"""

import errno
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import IO, NamedTuple

from .orders import Selection

CHUNK = 1 << 20
_MAX_FOLLOWED = 255
_HAS_WILDCARD = r"[*?[]"


class Entry(NamedTuple):
    """A file. One with an empty `path` is a source, and those that follow it lie within it."""

    path: str
    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0  # nanoseconds
    size: int = 0
    target: str = ""  # of a symbolic link, or the earlier `path` of a hard link
    device: int = 0
    attributes: dict[str, str] | None = None  # the extended ones, in hexadecimal
    source: str = ""  # of a source: its path as it was matched

    def line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"


class Found(NamedTuple):
    entry: Entry
    place: str  # its path on this machine
    status: os.stat_result


def resolve(root: str, path: str) -> str:
    """The absolute path, as seen from within `root`, that `path` leads to. It may not exist."""
    waiting, names, followed = path.split("/")[::-1], list[str](), 0
    while waiting:
        if (name := waiting.pop()) == "..":
            del names[-1:]
        elif name in ("", "."):
            continue
        elif os.path.islink(place := "/".join((root, *names, name))):
            if (followed := followed + 1) > _MAX_FOLLOWED:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            waiting += (target := os.readlink(place)).split("/")[::-1]
            names = [] if target.startswith("/") else names
        else:
            names.append(name)
    return "/" + "/".join(names)


def has_wildcard(pattern: str) -> bool:
    return bool(re.search(_HAS_WILDCARD, pattern))


class Tree:
    """A directory to take files from. No symbolic link leads out of it."""

    def __init__(self, root: str) -> None:
        self.root = root

    def is_hidden(self, path: str) -> bool:
        return False

    def may_show_below(self, path: str) -> bool:
        """Whether a hidden directory may hold something that is not hidden."""
        return False

    def missing(self, pattern: str) -> Exception:
        return OSError(f"there is no {pattern}")

    def select(self, selection: Selection) -> Iterator[Found]:
        for pattern in selection.patterns:
            names = os.path.normpath("/" + pattern).strip("/").split("/")
            is_found = False
            for source in dict.fromkeys(self._matches("", names, selection.is_deep)):
                links: dict[tuple[int, int], str] | None = {} if selection.keeps_links else None
                for found in self._source(source, self._top(source, pattern), links):
                    is_found = True
                    yield found
            if not is_found and not has_wildcard(pattern):
                raise self.missing(pattern)

    def _matches(self, above: str, names: list[str], is_deep: bool) -> Iterator[str]:
        if not names:
            yield above
        elif not has_wildcard(names[0]):
            yield from self._matches(os.path.join(above, names[0]), names[1:], is_deep)
        elif os.path.isdir(place := self.root + resolve(self.root, above)):
            is_any_depth = is_deep and names[0] == "**"
            if is_any_depth:
                yield from self._matches(above, names[1:], is_deep)
            pattern = re.sub(r"\\(.)", r"[\1]", names[0].replace("[^", "[!"))
            for name in sorted(os.listdir(place)):
                path = os.path.join(above, name)
                if self.is_hidden(path) and not self.may_show_below(path):
                    continue
                if not is_any_depth and fnmatchcase(name, pattern):
                    yield from self._matches(path, names[1:], is_deep)
                elif is_any_depth and names[1:] and not os.path.islink(f"{place}/{name}"):
                    yield from self._matches(path, names, is_deep)

    def _top(self, source: str, pattern: str) -> str:
        """Where a source leads. A dangling link that a wildcard has matched stays a link."""
        top = resolve(self.root, source)
        if has_wildcard(pattern) and not os.path.exists(self.root + top):
            top = os.path.join(
                resolve(self.root, os.path.dirname(source)), os.path.basename(source)
            )
        return top[1:]

    def _source(
        self, source: str, top: str, links: dict[tuple[int, int], str] | None
    ) -> Iterator[Found]:
        """What is at `top`, and all below that, each after its parent."""
        if not os.path.lexists(f"{self.root}/{top}") or (top != source and self.is_hidden(source)):
            return
        waiting, parents = [""], list[Found]()  # hidden ones, which show if a file in them does
        while waiting:
            whole = os.path.join(top, path := waiting.pop()).rstrip("/")
            is_hidden = bool(whole) and self.is_hidden(whole)
            if is_hidden and not self.may_show_below(whole):
                continue
            status = os.lstat(place := f"{self.root}/{whole}")
            if stat.S_ISSOCK(status.st_mode):
                continue
            if is_directory := stat.S_ISDIR(status.st_mode):
                names = sorted(os.listdir(place), reverse=True)
                waiting += (os.path.join(path, name) for name in names)
            elif is_hidden:
                continue
            entry = self.describe(path, place, status)._replace(source="" if path else source)
            if links is not None and not is_directory and status.st_nlink > 1:
                first = links.setdefault((status.st_dev, status.st_ino), path)
                if first != path and stat.S_ISREG(status.st_mode):
                    entry = entry._replace(size=0, target=first)
            parents = [it for it in parents if path.startswith(os.path.join(it.entry.path, ""))]
            parents.append(Found(entry, place, status))
            if not is_hidden:
                yield from parents
                parents = []

    def describe(self, path: str, place: str, status: os.stat_result) -> Entry:
        mode = status.st_mode
        return Entry(
            path,
            mode,
            status.st_uid,
            status.st_gid,
            status.st_mtime_ns,
            status.st_size if stat.S_ISREG(mode) else 0,
            os.readlink(place) if stat.S_ISLNK(mode) else "",
            status.st_rdev,
            self.attributes(place),
        )

    def attributes(self, place: str) -> dict[str, str]:
        try:
            names = set(os.listxattr(place, follow_symlinks=False)) - {"security.selinux"}
        except OSError:  # its file system has none
            return {}
        return {it: os.getxattr(place, it, follow_symlinks=False).hex() for it in sorted(names)}


def copy_data(source: IO[bytes], size: int, write: Callable[[bytes], object]) -> None:
    while size > 0:
        if not (data := source.read(min(size, CHUNK))):
            raise OSError("a file is cut short")
        write(data)
        size -= len(data)


def send(tree: Tree, selection: Selection, stream: IO[bytes]) -> None:
    for entry, place, _ in tree.select(selection):
        stream.write(entry.line())
        if entry.size:
            with open(place, "rb", buffering=0) as file:
                copy_data(file, entry.size, stream.write)
