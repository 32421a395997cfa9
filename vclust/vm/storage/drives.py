"""Persistent drives, which a VM writes to directly."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from ...images.blobs import Progress
from ...images.disks import QCOW2, format_of
from ...images.leases import Lease, live_records
from ...model.errors import UsageError, os_errors_as
from ...system.debug_log import ignored
from ...system.records import Stored, write_record
from ..devices import Drive, VolumeDisk
from ..spec import SavedVm
from . import drive_locks


def checked_drive(drive: Drive) -> Drive:
    """The drive as QEMU is to open it. Its format is never guessed: a guest can fake a header."""
    if not os.access(drive.path, os.R_OK | os.W_OK):
        fault = "may not be written" if os.path.exists(drive.path) else "is not there"
        raise UsageError(f"{drive.title} {fault}.")
    format_of(drive.path, drive.format or "raw")
    with open(drive.path, "rb") as file:
        if not drive.format and file.read(4) == QCOW2:
            raise UsageError(f"the drive {drive.path} looks like qcow2.", "Give it a `format`.")
    # QEMU cannot lock a qcow2 file for several writers.
    wants_lock = drive.mmp == "yes" or (drive.mmp == "cluster" and drive.format != "qcow2")
    path, is_locked = os.path.realpath(drive.path), wants_lock and drive_locks.has_locks(drive.path)
    return replace(drive, path=path, format=drive.format or "raw", is_locked=is_locked)


@contextmanager
def attached(drive: Drive, job_id: str, job_dir: Path, vm: str) -> Iterator[None]:
    """Claim the drive. Each VM writes a lease and then reads the others', so only one succeeds."""
    if drive.mmp == "no":
        yield
        return
    holders = Path(f"{drive.path}.in-use")
    own = holders / os.urandom(8).hex()
    try:
        with os_errors_as(UsageError, f"`mmp` needs to make {holders}"):
            holders.mkdir(exist_ok=True)
        write_record(own, Lease(str(job_dir), holder=f"{vm} of job {job_id}", mmp=drive.mmp))
        for path, other in live_records(holders):
            is_friend = other.job_dir == str(job_dir) and other.mmp == "cluster"
            if path != own and not (is_friend and drive.mmp == "cluster"):
                holder = other.holder or f"another user's job (see {path})"
                if isinstance(drive, VolumeDisk):
                    raise UsageError(f"the volume {drive.volume} is in use by {holder}.")
                raise UsageError(f"the drive {drive.path} is attached to {holder}; see `mmp`.")
        if drive_locks.is_held(drive.path, may_share=drive.mmp == "cluster"):
            raise UsageError(f"another program holds the drive {drive.path}.", "End that first.")
        yield
    finally:
        with ignored(OSError):
            own.unlink()
            holders.rmdir()


def is_device(drive: Drive) -> bool:
    return Path(drive.path).is_block_device()


def stamp(drive: Drive, progress: Progress) -> tuple[int, ...]:
    """A value that any write changes. A block device has no time of that, so it is read whole."""
    if not is_device(drive):
        found = os.stat(drive.path)
        return found.st_size, found.st_mtime_ns
    content = hashlib.sha256()
    with open(drive.path, "rb") as file:
        while data := file.read(1 << 20):
            if progress.abandoned.is_set():
                raise InterruptedError
            content.update(data)
            progress.bytes += len(data)
    return (int(content.hexdigest(), 16),)


def check_unchanged(vm: SavedVm, progress: Progress) -> None:
    if vm.state.is_off:  # it remembers nothing of them
        return
    for drive, then in zip(vm.spec.all(Drive), vm.drive_stamps, strict=True):
        now = stamp(drive, progress)
        first = Stored(Path(f"{vm.memory_file}.drive{drive.index}.json"), "stamp", tuple[int, ...])
        if not (expected := then or first.read()):  # release 0.1.0 has none for a block device
            first.write(now)
        elif now != expected:
            raise UsageError(
                f"{drive.title} has been written to since the checkpoint, and the "
                "restored VM would corrupt it."
            )
