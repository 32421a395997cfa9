"""An image that is more than a disk, as one file: a tar archive of a record and its files.

It holds the kernel, initramfs and modules of an image like tiny, or the disk of a container.
"""

import io
import json
import os
import tarfile
from pathlib import Path
from typing import IO

from msgspec import Struct, to_builtins

from ..model.container import ROOT_SIZE, ContainerConfig
from ..model.errors import UsageError
from ..model.measure import Meter, MeteredFile
from ..model.report import Reporter
from ..system import codec
from ..system.debug_log import ignored
from ..system.records import FORMAT
from . import blobs
from .repository import Content

_RECORD = "vclust-image.json"
_MAX_RECORD = 8 << 20
_SUFFIXES = {"kernel": "bin", "initramfs": "bin", "modules": "qcow2", "disk": "qcow2"}


class _Record(Struct):
    format: int
    kernel: str = ""  # its SHA-256
    initramfs: str = ""
    modules: str = ""
    disk: str = ""
    container: ContainerConfig | None = None


def is_bundle(path: str) -> bool:
    with ignored(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(100).rstrip(b"\0") == _RECORD.encode()
    return False


def pack(
    target: Path, label: str, reporter: Reporter, container: ContainerConfig | None, **sources: str
) -> None:
    """`sources` has the path of each of its files."""
    sources = {name: path for name, path in sources.items() if path}
    total = sum(map(os.path.getsize, sources.values()))
    meter = reporter.meter(f"checking {label}", total)
    sums = {name: blobs.checksum(path, meter) for name, path in sources.items()}
    meter.begin(f"writing {label}", total)
    record = json.dumps(to_builtins(_Record(FORMAT, container=container, **sums))).encode()
    with tarfile.open(target, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(_entry(_RECORD, len(record)), io.BytesIO(record))
        for name, source in sources.items():
            with open(source, "rb") as file:
                archive.addfile(
                    _entry(name, os.fstat(file.fileno()).st_size), MeteredFile(file, meter)
                )


def unpack(path: str, directory: Path, meter: Meter) -> Content:
    """Put its files in the directory."""
    try:
        with tarfile.open(path, "r:") as archive:
            record = codec.decode(_open(archive, _RECORD).read(_MAX_RECORD), _Record)
            if record.format > FORMAT:
                raise UsageError(f"{path} was written by a later vclust.", "Upgrade to read it.")

            def receive(name: str) -> str:
                read, suffix = MeteredFile(_open(archive, name), meter).read, _SUFFIXES[name]
                found = blobs.receive(read, directory, suffix, blobs.Progress())
                if found != f"{getattr(record, name)}.{suffix}":
                    raise ValueError(name)
                return found

            if record.container:
                return Content(ROOT_SIZE, (receive("disk"),), container=record.container)
            kernel, initramfs = receive("kernel"), receive("initramfs")
            modules = record.modules and receive("modules")
            return Content(kernel=kernel, initramfs=initramfs, modules=modules)
    except (tarfile.TarError, ValueError, KeyError):
        raise UsageError(f"{path} is damaged or cut short.", "Copy it again.") from None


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
