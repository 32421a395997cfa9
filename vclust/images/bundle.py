"""An image like tiny as one file: a tar archive of a record, a kernel and an initramfs."""

import io
import json
import os
import tarfile
from pathlib import Path
from typing import IO

from msgspec import Struct, to_builtins

from ..model.errors import UsageError
from ..system import codec
from ..system.debug_log import ignored
from ..system.records import FORMAT
from . import blobs

_RECORD = "vclust-image.json"
_FILES = ("kernel", "initramfs")


class _Record(Struct):
    format: int
    kernel: str = ""  # its SHA-256
    initramfs: str = ""


def is_bundle(path: str) -> bool:
    with ignored(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(100).rstrip(b"\0") == _RECORD.encode()
    return False


def pack(target: Path, *sources: str) -> None:
    record = json.dumps(to_builtins(_Record(FORMAT, *map(blobs.checksum, sources)))).encode()
    with tarfile.open(target, "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(_entry(_RECORD, len(record)), io.BytesIO(record))
        for name, source in zip(_FILES, sources, strict=True):
            with open(source, "rb") as file:
                archive.addfile(_entry(name, os.fstat(file.fileno()).st_size), file)


def unpack(path: str, directory: Path) -> tuple[str, str]:
    """Put its kernel and its initramfs in the directory, and return their names."""
    try:
        with tarfile.open(path, "r:") as archive:
            record = codec.decode(_open(archive, _RECORD).read(4096), _Record)
            if record.format > FORMAT:
                raise UsageError(f"{path} was written by a later vclust.", "Upgrade to read it.")
            kernel, initramfs = (
                blobs.receive(_open(archive, name).read, directory, "bin", blobs.Progress())
                for name in _FILES
            )
        if (kernel, initramfs) == (f"{record.kernel}.bin", f"{record.initramfs}.bin"):
            return kernel, initramfs
    except (tarfile.TarError, ValueError, KeyError):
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
