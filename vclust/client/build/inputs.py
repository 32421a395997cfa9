"""The files that steps take: a checksum of them, and a stream of them for the VM."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from ...guest.building.orders import Selection
from ...guest.building.trees import Entry, Found, copy_data
from ...model.errors import UsageError, VclustError
from ...model.text import quoted
from ...system import codec
from ...system.files import digest
from .context import Context, matcher_of
from .steps import Files, Heredoc, Source, Stage

_MAX_LINE = 1 << 20


class Inputs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._listing = cache(self._list)  # so that the steps get what was hashed
        self.sent: dict[tuple[Stage, Selection], Path] = {}  # what other stages' VMs have sent

    def checksum(self, source: Source) -> str:
        """It covers names, modes, owners and content, but not times."""
        if isinstance(source, Heredoc):
            return digest(source)
        if source.stage:
            found = hashlib.sha256()
            for entry, stream in self._received(source):
                found.update(entry._replace(mtime=0).line())
                copy_data(stream, entry.size, found.update)
            return found.hexdigest()
        with _reading():
            rows = [
                (it.entry._replace(mtime=0), it.entry.size and self._context.checksum(it))
                for it in self._listing(source)
            ]
        return digest(rows, source.unpacks)

    def write(self, source: Source, stream: IO[bytes]) -> int:
        """Return how many files or directories it has matched."""
        if isinstance(source, Heredoc):
            data = source.content.encode(errors="surrogateescape")
            entry = Entry("", stat.S_IFREG | 0o644, mtime=time.time_ns(), size=len(data))
            stream.write(entry._replace(source=source.name).line() + data)
            return 1
        if not source.stage:
            for found in self._listing(source):
                self._write_own(found, source.unpacks, stream)
            return sum(not it.entry.path for it in self._listing(source))
        count = 0
        for entry, received in self._received(source):
            stream.write(entry.line())
            copy_data(received, entry.size, stream.write)
            count += not entry.path
        return count

    def _list(self, files: Files) -> list[Found]:
        is_wanted = _filter(files)
        return [it for it in self._context.select(files.selection) if is_wanted(it.entry)]

    def _write_own(self, found: Found, unpacks: bool, stream: IO[bytes]) -> None:
        from .archives import is_archive, write_archive

        entry, place, before = found
        if unpacks and not entry.path and entry.size and is_archive(place):
            write_archive(place, entry.source, stream)
            after = os.stat(place)
            is_same = (after.st_ino, after.st_ctime_ns) == (before.st_ino, before.st_ctime_ns)
        else:
            stream.write(entry.line())
            is_same = not entry.size or _copy(place, stream) == self._context.checksum(found)
        if not is_same:  # it would be cached as what it was before
            raise UsageError(f"{quoted(place)} has changed during the build.", "Build again.")

    def _received(self, files: Files) -> Iterator[tuple[Entry, IO[bytes]]]:
        """Each entry, and the stream from which to read its data. A guest has written them."""
        assert files.stage
        is_wanted = _filter(files)
        with self.sent[files.stage, files.selection].open("rb") as stream:
            while line := stream.readline(_MAX_LINE):
                try:
                    entry = codec.decode(line, Entry)
                except ValueError:
                    raise VclustError(f"the VM of {files.stage.name} has sent nonsense.") from None
                if is_wanted(entry):
                    yield entry, stream
                else:
                    copy_data(stream, entry.size, len)


def _filter(files: Files) -> Callable[[Entry], bool]:
    """What --exclude leaves. Its patterns are relative to a source, or match a file's name."""
    if not files.excluded:
        return lambda entry: True
    matcher = matcher_of([*files.excluded])

    def is_wanted(entry: Entry) -> bool:
        if not entry.path and stat.S_ISDIR(entry.mode):
            return True
        return not matcher.matches(entry.path or os.path.basename(entry.source))

    return is_wanted


def _copy(place: str, stream: IO[bytes]) -> str:
    """Return the checksum of what was copied."""
    found = hashlib.sha256()
    with open(place, "rb") as file:
        while data := file.read(1 << 20):
            found.update(data)
            stream.write(data)
    return found.hexdigest()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "If the build does not need it, list it in .dockerignore."
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.", hint) from None
