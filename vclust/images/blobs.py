"""The files of images and checkpoints. Each is named by its SHA-256, and never changes."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from ..model.measure import Measure, Meter, MeteredFile
from ..model.report import Reporter
from ..system.debug_log import ignored
from ..system.files import sync

NAME = r"[0-9a-f]{64}\.[a-z0-9]{1,10}"
_CHUNK = 1 << 20
_ZEROS = bytes(_CHUNK)


class Progress:
    """How many bytes a thread has copied, and the flag that tells it to stop."""

    def __init__(self) -> None:
        self.bytes = 0
        self.total: int | None = None
        self.abandoned = threading.Event()

    def skip(self, count: int) -> None:
        """Note that so many bytes of the total need no copying."""
        self.total = self.total and self.total - count

    def measure(self) -> Measure:
        return Measure("", self.bytes, self.total)


def checksum(path: Path | str, meter: Meter | None = None) -> str:
    found = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        read = MeteredFile(file, meter).read if meter else file.read
        while data := read(_CHUNK):
            found.update(data)
    return found.hexdigest()


def seal(path: Path, suffix: str, sha256: str = "") -> str:
    """Give a finished file its name, and return that."""
    sync(path)
    path.chmod(0o400)
    return path.replace(path.with_name(f"{sha256 or checksum(path)}.{suffix}")).name


def seal_disk(path: Path, name: str, reporter: Reporter) -> str:
    """As `seal`, for the new qcow2 file of that image, which may be large."""
    sha256 = checksum(path, reporter.meter(f"storing {name}", path.stat().st_size))
    return seal(path, "qcow2", sha256)


def receive(read: Callable[[int], bytes], directory: Path, suffix: str, progress: Progress) -> str:
    path, found = directory / f".{os.urandom(6).hex()}", hashlib.sha256()
    try:
        with path.open("xb") as file:
            while data := read(_CHUNK):
                if progress.abandoned.is_set():
                    raise InterruptedError
                found.update(data)
                progress.bytes += len(data)
                if data == _ZEROS:
                    file.seek(_CHUNK, os.SEEK_CUR)
                else:
                    file.write(data)
            file.truncate()
        return seal(path, suffix, found.hexdigest())
    finally:
        path.unlink(missing_ok=True)


class Held:
    """An open file, which stays at hand whatever becomes of its path."""

    def __init__(self, path: str, suffix: str = "") -> None:
        self._path = path
        self.fd = os.open(path, os.O_RDONLY)
        self.alias = f"/proc/self/fd/{self.fd}"
        base = os.path.basename(path)
        self._name = base if re.fullmatch(NAME, base) else ""
        self._is_blob = bool(self._name)
        self._suffix = suffix or "bin"

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def close(self) -> None:
        os.close(self.fd)

    def keep(self, directory: Path, progress: Progress, near: Iterable[Path] = ()) -> str:
        """Put it in the directory, as a link if it or a twin in `near` allows. Return its name.

        Of several hosts that keep one file, the first does the work.
        """
        self._name = self._name or f"{checksum(self.alias)}.{self._suffix}"
        target, claim = directory / self._name, directory / f".{self._name}"
        places = [Path(self._path)] if self._is_blob else []
        places += (place / self._name for place in near)
        for twin in places:
            with ignored(OSError):
                if twin.stat().st_uid == os.getuid():
                    os.link(twin, target)
                    break
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            return self._name
        try:
            if target.exists():
                progress.skip(self.size)
            else:
                suffix = self._name.partition(".")[2]
                with open(self.alias, "rb") as file:
                    if receive(file.read, directory, suffix, progress) != self._name:
                        raise OSError(f"{self._path} is damaged")
        finally:
            claim.unlink()
        return self._name
