"""Persistent drives, which a VM writes to directly."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..images.blobs import Progress
from ..images.disks import QCOW2, format_of
from ..images.leases import live_records
from ..model.errors import UsageError
from ..system.debug_log import ignored
from ..system.records import read_record, write_record
from . import drive_locks
from .spec import Drive, SavedVm


def checked_drive(drive: Drive) -> Drive:
    """The format is never guessed: a guest can write any header into a raw file."""
    if not os.access(drive.path, os.R_OK | os.W_OK):
        fault = "may not be written" if os.path.exists(drive.path) else "is not there"
        raise UsageError(f"the persistent drive {drive.path} {fault}.")
    format_of(drive.path, drive.format or "raw")
    with open(drive.path, "rb") as file:
        if not drive.format and file.read(4) == QCOW2:
            raise UsageError(f"the drive {drive.path} looks like qcow2.", "Give it a `format`.")
    return drive._replace(path=os.path.realpath(drive.path), format=drive.format or "raw")


@contextmanager
def attached(drive: Drive, job_id: str, job_dir: Path, vm: str) -> Iterator[None]:
    """Each claimant writes a record and then reads the others', so two never both succeed."""
    if drive.mmp == "no":
        yield
        return
    holders = Path(f"{drive.path}.in-use")
    own = holders / os.urandom(8).hex()
    record = {"job_dir": str(job_dir), "holder": f"{vm} of job {job_id}", "mmp": drive.mmp}
    try:
        try:
            holders.mkdir(exist_ok=True)
        except OSError as error:
            raise UsageError(f"`mmp` needs to make {holders}: {error.strerror}.") from None
        write_record(own, record)
        for path, other in live_records(holders):
            is_friend = other.get("job_dir") == str(job_dir) and other["mmp"] == "cluster"
            if path != own and not (is_friend and drive.mmp == "cluster"):
                holder = other.get("holder") or f"another user's job (see {path})"
                raise UsageError(f"the drive {drive.path} is attached to {holder}; see `mmp`.")
        if drive_locks.is_held(drive.path, may_share=drive.mmp == "cluster"):
            raise UsageError(f"another program holds the drive {drive.path}.", "End that first.")
        yield
    finally:
        with ignored(OSError):
            own.unlink()
            holders.rmdir()


def is_lockable(drive: Drive) -> bool:
    """QEMU cannot lock a qcow2 file for several writers."""
    is_wanted = drive.mmp == "yes" or (drive.mmp == "cluster" and drive.format == "raw")
    return is_wanted and drive_locks.has_locks(drive.path)


def is_device(drive: Drive) -> bool:
    return Path(drive.path).is_block_device()


def stamp(drive: Drive, progress: Progress) -> list[int]:
    """Changes with any write. A block device has no time of its last one, so it is read whole."""
    if not is_device(drive):
        found = os.stat(drive.path)
        return [found.st_size, found.st_mtime_ns]
    content = hashlib.sha256()
    with open(drive.path, "rb") as file:
        while data := file.read(1 << 20):
            if progress.abandoned.is_set():
                raise InterruptedError
            content.update(data)
            progress.bytes += len(data)
    return [int(content.hexdigest(), 16)]


def check_unchanged(vm: SavedVm, progress: Progress) -> None:
    for index, (drive, then) in enumerate(zip(vm.design.drives, vm.drive_stamps, strict=True)):
        now = stamp(drive, progress)
        if now != (then or _first_stamp(vm, index, now)):
            raise UsageError(
                f"the drive {drive.path} has been written to since the checkpoint, and the "
                "restored VM would corrupt it."
            )


def _first_stamp(vm: SavedVm, index: int, now: list[int]) -> list[int]:
    """Release 0.1.0 stored none for a block device, so the first restore does."""
    path = Path(f"{vm.memory_file}.drive{index}.json")
    if not (record := read_record(path)):
        write_record(path, record := {"stamp": now})
    return list(record["stamp"])
