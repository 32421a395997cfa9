"""Reads logs as they grow. They may be on NFS, so the reader polls."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..model.console import readable
from ..model.service import older_log
from ..model.stack.roster import Roster
from ..system.files import entries, refresh

POLL_SECONDS = 0.2
_LONGEST_LINE = 1 << 16
_REMEMBERED = 1024  # bytes
_GAP = b"\n[vclust: the log grew too fast to follow, and some of it may be missing here]\n"


def labelled(label: str, width: int, line: str) -> str:
    return f"{label:{width}} | {line}"


class Lines:
    """Cuts a stream into lines that are safe for a terminal."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, more: bytes, is_last: bool) -> list[str]:
        """An unfinished line waits, unless this `is_last`."""
        data = self._unfinished + more
        end = data.rfind(b"\n") + 1
        end = len(data) if is_last or len(data) - end > _LONGEST_LINE else end
        self._unfinished = data[end:]
        return readable(data[:end]).splitlines()


class LogFollower:
    """One log, whose writer may move it to its `older_log`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode: int | None = None
        self._offset, self._last = 0, b""
        self._lines = Lines()

    def read(self) -> bytes:
        """What is new since the last time."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            earlier = b""
            if not self._goes_on_in(file):
                earlier = self._rest_of_older()
                self._inode, self._offset, self._last = os.fstat(file.fileno()).st_ino, 0, b""
                file.seek(0)
            self._offset += len(data := file.read())
            self._last = (self._last + data)[-_REMEMBERED:]
            return earlier + data
        return b""

    def lines(self, is_last: bool) -> list[str]:
        return self._lines.feed(self.read(), is_last)

    def _goes_on_in(self, file: BinaryIO) -> bool:
        """Whether it is the file last read, and now at that place. A new one may get its inode."""
        file.seek(self._offset - len(self._last))
        is_same = os.fstat(file.fileno()).st_ino == self._inode
        return is_same and file.read(len(self._last)) == self._last

    def _rest_of_older(self) -> bytes:
        with suppress(FileNotFoundError), older_log(self._path).open("rb") as file:
            if self._goes_on_in(file):
                return file.read()
            file.seek(0)
            return file.read() if self._inode is None else _GAP + file.read()
        return b""


class ServiceLogs:
    """The logs of all services in those ranks, also of ones that start later."""

    def __init__(self, directory: Path, roster: Roster, ranks: set[int] | None) -> None:
        self._directory = directory / "logs/services"
        self._ranks = ranks
        self._followers: dict[Path, LogFollower] = {}
        labels = enumerate(zip(roster.members, roster.labels(), strict=True))
        self._labels = {(member.template, rank): label for rank, (member, label) in labels}
        self._width = max(map(len, self._labels.values()), default=0)

    def lines(self, is_last: bool) -> Iterator[str]:
        """The new lines, each after its service's name."""
        refresh(self._directory)
        for path in sorted(entries(self._directory)):
            found = re.fullmatch(r"(.+)\.vm([0-9]+)\.log", path.name)
            if found and (self._ranks is None or int(found[2]) in self._ranks):
                label = self._labels.get((found[1], int(found[2])), f"{found[1]} (vm{found[2]})")
                follower = self._followers.setdefault(path, LogFollower(path))
                yield from (labelled(label, self._width, it) for it in follower.lines(is_last))
