"""The job directories of a scheduler's jobs, on storage that a cluster's hosts share.

A directory is named by a UUID, since it is needed before there is an id, and since a job can
hold several clusters in turn. A link under the job's id points to the latest.
"""

import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...jobs.directory import JobDirectory
from ...jobs.record import RETENTION_SECONDS, Job
from ...jobs.record_files import OUTCOME, SUBMITTED, latest_record
from ...model.errors import VclustError
from ...system.debug_log import ignored
from ...system.directories import make_directory
from ...system.files import entries, refresh, remove_tree
from ...system.records import write_record

_EXPIRED_AT_ONCE = 32


class Origin(NamedTuple):
    """What a job's record notes of its scheduler."""

    cluster: str  # the scheduler's
    submission: str = ""  # of a batch job: the directory with its request
    is_array: bool = False  # and not one of its tasks
    is_borrowed: bool = False  # vclust did not make the allocation
    launcher_host: str = ""
    number: str = ""  # the id of an array's task as a job of its own
    restarts: int = 0


def origin_of(job: Job) -> Origin:
    return Origin(**{k: v for k, v in job.scheduler.items() if k in Origin._fields})


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def around(cls, directory: JobDirectory) -> "Store":
        return cls(directory.path.parents[1])

    def create(self) -> JobDirectory:
        import uuid

        directory = JobDirectory(self.root / "runs" / str(uuid.uuid4()))
        make_directory(directory.logs)
        return directory

    def link(self, job: Job) -> None:
        place = make_directory(self.root / "ids" / origin_of(job).cluster)
        temporary = place / f".{os.urandom(6).hex()}"
        temporary.symlink_to(f"../../runs/{job.cluster}")
        temporary.replace(place / job.id)

    def claim(self, job: Job, last: Job | None) -> bool:
        """Link it in place of `last`, unless another cluster has been quicker."""
        place = make_directory(self.root / "ids" / origin_of(job).cluster)
        try:
            (Path(last.job_dir, "next") if last else place / job.id).symlink_to(
                f"../{job.cluster}" if last else f"../../runs/{job.cluster}"
            )
        except FileExistsError:
            if last or (place / job.id).exists():
                return False
        self.link(job)
        return True

    def note_submission(self, job: Job) -> None:
        write_record(Path(job.job_dir, SUBMITTED), job)

    def note_outcome(self, job: Job) -> None:
        """A scheduler forgets a job within minutes."""
        JobDirectory(Path(job.job_dir)).forget_key()
        with ignored(VclustError):
            write_record(Path(job.job_dir, OUTCOME), job)

    def note_neighbour(self, here: str, there: str) -> None:
        """Listings on one cluster include the jobs that it has sent to another."""
        (make_directory(self.root / "neighbours" / here) / there).touch()

    def neighbours(self, here: str) -> list[str]:
        return sorted(path.name for path in entries(self.root / "neighbours" / here))

    def find(self, cluster: str, job_id: str) -> Job | None:
        link = self.root / "ids" / cluster / job_id
        refresh(link.parent)
        return latest_record(link)

    def tasks(self, cluster: str, array_id: str) -> list[str]:
        """Those that have started."""
        names = (path.name for path in entries(self.root / "ids" / cluster))
        return [name for name in names if name.startswith(f"{array_id}_")]

    def everything(self) -> list[Job]:
        return [job for job in map(latest_record, entries(self.root / "runs")) if job and job.id]

    def forget_expired(self, look_up: Callable[[Job], object]) -> None:
        """Each new job looks at a few, which keeps up at a cost that hardly grows.

        `look_up` asks the scheduler about an old job that has no result, and notes any.
        """
        runs = entries(self.root / "runs")
        for path in random.sample(runs, min(len(runs), _EXPIRED_AT_ONCE)):
            with ignored(OSError, VclustError):
                if time.time() - path.stat().st_mtime < RETENTION_SECONDS:
                    continue
                job = latest_record(path)
                link = (
                    self.root / "ids" / origin_of(job).cluster / job.id if job and job.id else None
                )
                if job and link and not job.state.ended:
                    os.utime(path)
                    look_up(job)
                    continue
                if link and link.is_symlink() and link.readlink().name == path.name:
                    link.unlink()
                remove_tree(path)
