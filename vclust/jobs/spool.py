"""Carries all of a service's output from its node agent to the launcher, in the job directory.

A log keeps only its end. A spool's pieces stay until the launcher has read them.
"""

from contextlib import suppress
from pathlib import Path

from ..system.debug_log import ignored
from ..system.directories import make_directory

_PIECE_SIZE = 1 << 20


class Spool:
    """One rank's, for its writer or its reader."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._directory, self._rank = directory, rank
        self._number = self._offset = 0

    def write(self, data: bytes) -> None:
        with ignored(OSError):  # a full disk costs the output, not the service
            if not self._offset:
                make_directory(self._directory)
            with self._piece(self._number).open("ab") as file:
                self._offset += file.write(data)
            if self._offset >= _PIECE_SIZE:
                self._number, self._offset = self._number + 1, 0

    def read(self) -> bytes:
        """What is new, up to a piece's end."""
        is_whole, path, data = (
            self._piece(self._number + 1).exists(),
            self._piece(self._number),
            b"",
        )
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offset)
            self._offset += len(data := file.read())
        if not is_whole:
            return data
        path.unlink(missing_ok=True)
        self._number, self._offset = self._number + 1, 0
        return data or self.read()

    def _piece(self, number: int) -> Path:
        return self._directory / f"{self._rank}.{number}"
