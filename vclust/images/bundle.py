"""An image like tiny as one file: a tar archive of a record, a kernel and an initramfs."""

import io
import json
import os
import tarfile
from pathlib import Path
from typing import IO

from ..model.errors import UsageError
from ..system.debug_log import ignored
from ..system.records import FORMAT
from . import blobs

_RECORD = "vclust-image.json"
_FILES = ("kernel", "initramfs")


def is_bundle(path: str) -> bool:
    with ignored(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(100).rstrip(b"\0") == _RECORD.encode()
    return False


def pack(target: Path, *sources: str) -> None:
    sums = dict(zip(_FILES, map(blobs.checksum, sources), strict=True))
    record = json.dumps({"format": FORMAT, **sums}).encode()
    with tarfile.open(target, "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(_entry(_RECORD, len(record)), io.BytesIO(record))
        for name, source in zip(_FILES, sources, strict=True):
            with open(source, "rb") as file:
                archive.addfile(_entry(name, os.fstat(file.fileno()).st_size), file)


def unpack(path: str, directory: Path) -> dict[str, str]:
    """Return the names that its files have there."""
    try:
        with tarfile.open(path, "r:") as archive:
            record = json.loads(_open(archive, _RECORD).read(4096))
            if record["format"] > FORMAT:
                raise UsageError(f"{path} was written by a later vclust.", "Upgrade to read it.")
            found = {
                name: blobs.receive(_open(archive, name).read, directory, "bin", blobs.Progress())
                for name in _FILES
            }
        if all(found[name] == f"{record[name]}.bin" for name in _FILES):
            return found
    except (tarfile.TarError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UsageError(f"{path} is damaged or cut short.", "Copy it again.")


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry


def _open(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    entry = archive.getmember(name)
    file = archive.extractfile(entry) if entry.isreg() and not entry.issparse() else None
    if not file:
        raise KeyError(name)
    return file
