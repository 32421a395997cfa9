"""The cache of warm images: booted VMs, which new ones are cloned from.

An entry holds `memory`, `state`, perhaps `disk` and, once it is whole, a record. Its users share a
lock on its directory, and clones have its files open, so removal cannot harm them.
"""

import fcntl
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ..guest import wire
from ..images import blobs
from ..model.errors import VclustError
from ..system.debug_log import ignored
from ..system.files import (
    acquire,
    digest,
    disk_usage,
    entries,
    fingerprint,
    is_in_memory,
    remove_tree,
)
from ..system.machine.resources import boot_id, cpu_description
from ..system.records import read_record, write_record
from .boot.cloud_init import CloudInitBoot
from .qemu.binary import Qemu
from .qemu.command_line import command_line
from .spec import VmSpec

_MEMORY, _STATE, _DISK, _RECORD = "memory", "state", "disk", "warm.json"


class WarmImage(NamedTuple):
    """An open warm image. Clones map its memory privately.

    QEMU before 8.1 maps only whole files. So for a guest with several NUMA nodes, `memory` is
    QEMU's stream of the whole VM, which each clone loads, and `state` is empty.
    """

    memory: int  # a descriptor
    state: bytes
    disk: int | None  # a descriptor of what the guest has written while it booted

    @property
    def fds(self) -> list[int]:
        return [fd for fd in (self.memory, self.disk) if fd is not None]

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)


class _Record(Struct):
    files: list[list[int]]  # their fingerprints
    state: int  # its checksum
    boot: str  # the host's boot id


def warm_key(qemu: Qemu, spec: VmSpec) -> str:
    """A name for the warm image of a spec that is laid out. It covers all that a guest can see."""
    spec = spec.blank()
    cpu, boot, blank = cpu_description(), spec.boot, spec.with_files(os.path.basename)
    changeable = (it for it in boot.files if not re.fullmatch(blobs.NAME, os.path.basename(it)))
    return digest(
        command_line(qemu, blank, "", ["" for _ in blank.devices]),
        [boot.user_data.content, boot.instance_id] if isinstance(boot, CloudInitBoot) else [],
        [qemu.version, wire.LEVEL],  # the checks on a warm image come with the level
        [fingerprint(path) for path in (qemu.path, *changeable)],
        [cpu.get(name) for name in ("model name", "stepping", "microcode", "flags")],
    )


class Entry:
    """One place in the cache, kept from removal until `close`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.disk = self._directory / _DISK
        self.build_lock = self._directory / "build.lock"
        for _ in range(5):  # a trim may be removing it
            self._directory.mkdir(0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                self._pin = os.open(self._directory, os.O_RDONLY)
                with suppress(FileNotFoundError):
                    if acquire(self._pin, 5, fcntl.LOCK_SH) and os.path.samestat(
                        os.fstat(self._pin), self._directory.stat()
                    ):
                        os.utime(self._directory)
                        return
                os.close(self._pin)
        raise OSError(f"cannot lock {self._directory}")

    def close(self) -> None:
        os.close(self._pin)

    def open(self) -> WarmImage | None:
        return _open(self._directory)

    def begin(self, size: int) -> int:
        """Open a new memory file, under the build lock. Clones keep any old one."""
        self.discard()
        memory = os.open(self._directory / _MEMORY, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # On tmpfs a clone fills the holes that it touches, and would die if there were no room.
            if size and is_in_memory(self._directory):
                os.posix_fallocate(memory, 0, size)
            os.ftruncate(memory, size)
        except OSError:
            os.close(memory)
            self.discard()
            raise
        return memory

    def publish(self, state: bytes) -> None:
        (self._directory / _STATE).write_bytes(state)
        files = (path for path in (self._directory / _MEMORY, self.disk) if path.exists())
        write_record(self._directory / _RECORD, _describe(state, files), durable=False)

    def invalidate(self) -> None:
        (self._directory / _RECORD).unlink(missing_ok=True)

    def discard(self) -> None:
        for name in (_RECORD, _MEMORY, _STATE, _DISK):
            (self._directory / name).unlink(missing_ok=True)


def _describe(state: bytes, files: Iterable[Path | str]) -> _Record:
    # Reading all of the memory would cost as much as a clone does. Any write to it changes its
    # ctime, and a crash of the host, which may lose pages, changes the boot id.
    return _Record(list(map(fingerprint, files)), zlib.crc32(state), boot_id())


def _open(directory: Path) -> WarmImage | None:
    """The warm image, if it is there and exactly as it was written."""
    with ignored(OSError, VclustError):
        record = read_record(directory / _RECORD, _Record)
        state = (directory / _STATE).read_bytes()
        memory = os.open(directory / _MEMORY, os.O_RDONLY)
        disk = os.open(directory / _DISK, os.O_RDONLY) if (directory / _DISK).exists() else None
        found = WarmImage(memory, state, disk)
        if record == _describe(state, (f"/proc/self/fd/{fd}" for fd in found.fds)):
            return found
        found.close()
    return None


def trim(root: Path, limit: int, dry_run: bool = False) -> list[tuple[Path, int]]:
    """Remove unusable entries, then the least recently used until `limit` bytes are left.

    Entries in use stay. Return what went, with its size.
    """
    found = []
    for path in entries(root):
        with suppress(FileNotFoundError):
            if image := _open(path):
                image.close()
            found.append((bool(image), path.stat().st_mtime, path, disk_usage(path)))
    total, removed = sum(size for *_, size in found), []
    for usable, _, path, size in sorted(found):
        if usable and total <= limit:
            break
        with suppress(FileNotFoundError):
            lock = os.open(path, os.O_RDONLY)
            if acquire(lock):
                if not dry_run:
                    remove_tree(path)
                removed.append((path, size))
                total -= size
            os.close(lock)
    return removed
