"""Where a host keeps VMs' large files: warm images, and what guests write to their disks.

That is `local-dir`. But its default is in /tmp, which may be in memory, where files count against
a job's limit, or be private to a job. Then /var/tmp takes them, if it is a better place.
"""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.record import Job
from ...model.errors import UsageError
from ...system.debug_log import ignored
from ...system.files import is_in_memory, mount_of

_OTHER = Path("/var/tmp")
_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs")


def directory(settings: Settings, job: Job | None = None) -> Path:
    """A private directory: on disk if possible, and then one that outlasts `job` if possible."""

    def drawbacks(path: Path) -> tuple[bool, bool]:
        return is_in_memory(path), bool(job and ends_with(job, path))

    usual = settings.local("warm").parent
    found = drawbacks(usual)
    if any(found) and (other := _alternative(settings)) and drawbacks(_OTHER) < found:
        with ignored(UsageError, OSError):  # any user can take that name first
            return other.local("warm").parent
    return usual


def warm_caches(settings: Settings) -> list[Path]:
    """Every directory in which this host may have warm images."""
    caches = [settings.local("warm")]
    if (other := _alternative(settings)) and other.local_dir.exists():
        with ignored(UsageError, OSError):
            caches.append(other.local("warm"))
    return caches


def ends_with(job: Job, path: Path) -> bool:
    """Whether `path` is on a mount that a scheduler has made for that job alone.

    Slurm's job_container/tmpfs and the plugins like it bind a directory with the job's number.
    """
    number = re.match(r"\d+", job.scheduler.number or job.scheduler.native_id or job.id)
    if not job.is_scheduled or not number:
        return False
    return bool(re.search(rf"/(slurm|job)?[._-]?{number[0]}([._/-]|$)", mount_of(path).root))


def _alternative(settings: Settings) -> Settings | None:
    """The settings with a directory in /var/tmp, unless that is unfit or `local-dir` is chosen."""
    name = f"vclust-{os.getuid()}"
    is_usable = settings.local_dir == Path("/tmp", name) and os.access(_OTHER, os.W_OK)
    if is_usable and mount_of(_OTHER).kind in _LOCAL_DISKS:
        return replace(settings, local_dir=_OTHER / name)
    return None
