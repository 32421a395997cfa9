"""The cache of snapshots that VMs are cloned from.

An entry holds `memory`, `state`, perhaps `disk` and, once it is whole, a record. Its users share a
lock on its directory, and clones have its files open, so removal cannot harm them.
"""

import fcntl
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..guest import wire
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
from ..system.records import read_record, write_record
from ..system.resources import boot_id, cpu_description
from .qemu.command_line import Attachments, Hardware, Sockets, command_line

_MEMORY, _STATE, _DISK, _RECORD = "memory", "state", "disk", "snapshot.json"


class WarmImage(NamedTuple):
    memory: int  # a descriptor
    state: bytes
    disk: int | None  # a descriptor of what the guest has written while it booted

    @property
    def fds(self) -> list[int]:
        return [fd for fd in (self.memory, self.disk) if fd is not None]

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)


def snapshot_key(hardware: Hardware) -> str:
    cpu, design = cpu_description(), hardware.design
    shares = hardware.shares([mount._replace(host="", read_only=True) for mount in design.mounts])
    return digest(
        command_line(hardware, "", Sockets(0, 0, 0, 0), Attachments(shares)),
        [list(map(os.path.basename, design.layers)), design.user_data, design.instance_id],
        [hardware.qemu.version, wire.LEVEL],  # the checks on a snapshot come with the level
        [fingerprint(path) for path in (hardware.qemu.path, *design._replace(layers=()).files)],
        [cpu.get(name) for name in ("model name", "stepping", "microcode", "flags")],
    )


class Entry:
    """One place in the cache, kept from removal until `close`."""

    def __init__(self, root: Path, hardware: Hardware) -> None:
        self._directory = root / snapshot_key(hardware)
        self._size = hardware.memory << 20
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

    def begin(self) -> int:
        """Under the build lock: a descriptor of a new memory file. Clones keep any old one."""
        self.discard()
        memory = os.open(self._directory / _MEMORY, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # On tmpfs a clone fills the holes that it touches, and would die if there were no room.
            if is_in_memory(self._directory):
                os.posix_fallocate(memory, 0, self._size)
            os.ftruncate(memory, self._size)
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


def _describe(state: bytes, files: Iterable[Path | str]) -> dict[str, object]:
    # Reading all of the memory would cost as much as a clone does. Any write to it changes its
    # ctime, and a crash of the host, which may lose pages, changes the boot id.
    return {"files": list(map(fingerprint, files)), "state": zlib.crc32(state), "boot": boot_id()}


def _open(directory: Path) -> WarmImage | None:
    """The snapshot, if it is there and exactly as it was written."""
    with ignored(OSError, VclustError):
        record, state = read_record(directory / _RECORD), (directory / _STATE).read_bytes()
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
            if snapshot := _open(path):
                snapshot.close()
            found.append((bool(snapshot), path.stat().st_mtime, path, disk_usage(path)))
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
