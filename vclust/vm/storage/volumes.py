"""Named volumes: disks with ext4 that outlast jobs, each in a directory of `volume-dir`."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from ...config.settings import Settings
from ...images.leases import live_records
from ...model.errors import UsageError, nearest, os_errors_as
from ...model.text import quoted
from ...system.directories import make_directory
from ...system.files import disk_usage, entries, refresh, remove_tree, sync
from ...system.records import read_record, write_record
from ..devices import VolumeDisk
from . import drives

SIZE = 1 << 40  # that a guest sees. On the host it takes only what has been written
_DISK, _RECORD = "disk.qcow2", "volume.json"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}"
_LEFT_SECONDS = 3600  # after which a volume that is half made or half deleted is cleared


class _Record(Struct):
    created: float
    project: str


@dataclass(frozen=True, slots=True, kw_only=True)
class VolumeInfo:
    """A named volume, as `vclust volume list --json` has it."""

    name: str
    project: str | None  # of the Compose file that made it
    created_at: float
    bytes: int  # that it takes on the host
    used_by: str | None  # the VM and the job that have it now


class VolumeStore:
    """This user's named volumes."""

    def __init__(self, settings: Settings) -> None:
        self._root = settings.volume_dir

    def names(self) -> list[str]:
        refresh(self._root)
        return sorted(it.name for it in entries(self._root) if re.fullmatch(_NAME, it.name))

    def has(self, name: str) -> bool:
        return self._directory(name).exists()

    def describe(self, name: str) -> VolumeInfo:
        directory = self._existing(name)
        record = read_record(directory / _RECORD, _Record) or _Record(0, "")
        leases = (lease for _, lease in live_records(directory / f"{_DISK}.in-use"))
        return VolumeInfo(
            name=name,
            project=record.project or None,
            created_at=record.created,
            bytes=disk_usage(directory),
            used_by=next((it.holder or "another user's job" for it in leases), None),
        )

    def disk(self, name: str, index: int = 0, owner: int = 0) -> VolumeDisk:
        path = str(self._directory(name) / _DISK)
        return VolumeDisk(
            "virtio", "writeback", index, path, "yes", "qcow2", volume=name, owner=owner
        )

    def create(self, name: str, project: str = "") -> None:
        """Make an empty volume, unless there is one of that name."""
        from ...images.filesystem.ext4 import Ext4Writer
        from ...images.filesystem.tree import directory

        if self.has(name):
            return
        staged, tree = self._aside(), directory(mtime=time.time_ns())
        tree.make_directories([b"data"])  # the rest is the guest agent's
        with os_errors_as(UsageError, f"cannot make the volume {name} in {self._root}"):
            make_directory(staged)
            try:
                with (staged / _DISK).open("xb") as file:
                    Ext4Writer(file, SIZE).finish(tree)
                    os.fsync(file.fileno())
                write_record(staged / _RECORD, _Record(time.time(), project))
                staged.rename(self._directory(name))
                sync(self._root)
            except OSError:
                if not self.has(name):  # else another job has been quicker
                    raise
            finally:
                remove_tree(staged)

    def delete(self, name: str) -> None:
        directory, aside = self._existing(name), self._aside()
        with os_errors_as(UsageError, f"cannot delete the volume {name}"):
            os.utime(directory)  # a lease counts while what it names is new
            with drives.attached(self.disk(name), "none", directory, "`vclust volume delete`"):
                directory.rename(aside)
        remove_tree(aside)

    def _aside(self) -> Path:
        for path in entries(self._root):
            made = re.fullmatch(r"\.aside-([0-9]+)-\w+", path.name)
            if made and time.time() - int(made[1]) > _LEFT_SECONDS:
                remove_tree(path)
        return self._root / f".aside-{time.time():.0f}-{os.urandom(4).hex()}"

    def _directory(self, name: str) -> Path:
        if not re.fullmatch(_NAME, name):
            raise UsageError(
                f"{quoted(name)} is not a volume's name.",
                "Use up to 200 letters, digits, '_', '.' and '-'.",
            )
        return self._root / name

    def _existing(self, name: str) -> Path:
        if not self.has(name):
            advice = nearest(name, known) if (known := self.names()) else "You have none."
            raise UsageError(f"there is no volume {quoted(name)}.", advice)
        return self._directory(name)
