"""Writes a stream of files into this process's root, as COPY does."""

import json
import os
import re
import stat
from contextlib import suppress
from typing import IO

from .accounts import owner_of
from .orders import Placement
from .trees import Entry, copy_data

MODE = r"[0-7]{1,4}|0[0-7]{4}|[ugoa]*([-+=][rwxXst]*)+(,[ugoa]*([-+=][rwxXst]*)+)*"
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


def changed_mode(mode: int, change: str) -> int:
    """The permissions that `chmod CHANGE` gives to a file of that mode."""
    if change.isdecimal():
        return int(change, 8)
    for clause in change.split(","):
        who = 0
        for letter in re.split("[-+=]", clause)[0] or "a":
            who |= _WHO[letter]
        for sign, letters in re.findall("([-+=])([rwxXst]*)", clause):
            is_searched = stat.S_ISDIR(mode) or mode & 0o111
            letters = letters.replace("X", "x" if is_searched else "")
            bits = sum(_RIGHTS[letter] for letter in set(letters)) & who
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~who | bits}[sign]
    return stat.S_IMODE(mode)


def make_directories(path: str, owner: tuple[int, int] | None = None) -> list[str]:
    """Make a directory and those above it. Return the new ones, from the top down."""
    if os.path.isdir(path):
        return []
    made = make_directories(os.path.dirname(path := os.path.realpath(path)), owner)
    if os.path.lexists(path):
        raise OSError(f"{path} is not a directory")
    os.mkdir(path, 0o755)
    if owner:
        os.chown(path, *owner)
    return [*made, path]


class Placer:
    """Writes one stream. With `is_exact`, its one source becomes the target, even a directory."""

    def __init__(self, placement: Placement, stream: IO[bytes], is_exact: bool = False) -> None:
        self._placement = placement
        self._stream = stream
        self._is_exact = is_exact
        self._owner = owner_of(placement.owner) if placement.owner else None
        self._top = ""  # where the current source has gone
        self._times: list[tuple[str, int]] = []  # of directories, to be set when they are full

    def place(self) -> None:
        for line in self._stream:
            if (entry := Entry(*json.loads(line))).path:
                self._write(f"{self._top}/{entry.path}", entry)
            else:
                self._begin(entry)
        for path, mtime in self._times:
            os.utime(path, ns=(mtime, mtime))

    def _begin(self, entry: Entry) -> None:
        target, _, mode, keeps_parents = self._placement
        is_directory = stat.S_ISDIR(entry.mode)
        if keeps_parents:
            target = os.path.join(target, entry.source)
        elif not is_directory and (target.endswith("/") or os.path.isdir(target)):
            target = os.path.join(target, os.path.basename(entry.source))
        self._top = os.path.realpath(target)
        if not is_directory or self._is_exact or (keeps_parents and entry.source):
            self._write(self._top, entry)
        elif make_directories(self._top, self._owner) and mode:  # only its content is copied
            os.chmod(self._top, changed_mode(stat.S_IFDIR | 0o755, mode))

    def _write(self, path: str, entry: Entry) -> None:
        make_directories(os.path.dirname(path), self._owner)  # an archive may leave them out
        if stat.S_ISDIR(entry.mode):
            if not os.path.isdir(path):
                _remove(path)
                os.mkdir(path)
            elif os.path.islink(path):  # such as /bin, where it leads to /usr/bin
                return
            self._times.append((path, entry.mtime))
        else:
            _remove(path)
            if stat.S_ISLNK(entry.mode):
                os.symlink(entry.target, path)
            elif entry.target:
                os.link(f"{self._top}/{entry.target}", path, follow_symlinks=False)
                return
            elif stat.S_ISREG(entry.mode):
                with open(path, "xb") as file:
                    copy_data(self._stream, entry.size, file.write)
            else:
                os.mknod(path, entry.mode, entry.device)
        self._finish(path, entry)

    def _finish(self, path: str, entry: Entry) -> None:
        """Set a file's attributes. Its owner is first, as that clears set-id bits."""
        os.lchown(path, *(self._owner or (entry.uid, entry.gid)))
        for name, value in (entry.attributes or {}).items():
            with suppress(OSError):  # as with `cp -a`
                os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            change = self._placement.mode
            os.chmod(path, changed_mode(entry.mode, change) if change else entry.mode & 0o7777)
        os.utime(path, ns=(entry.mtime, entry.mtime), follow_symlinks=False)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        raise OSError(f"cannot replace the directory {path} with a file") from None
