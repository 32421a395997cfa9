"""Where a backend keeps its jobs' directories, and how it finds them by id."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..model.errors import VclustError
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import entries, refresh, remove_tree
from .directory import JobDirectory
from .record import RETENTION_SECONDS, Job


def _forget_expired(paths: Iterable[Path], may_go: Callable[[Path, Job | None], bool]) -> None:
    """Remove the directories in which nothing has been recorded for as long as results are kept."""
    for path in paths:
        with ignored(OSError, VclustError):
            is_old = time.time() - path.stat().st_mtime > RETENTION_SECONDS
            if is_old and may_go(path, JobDirectory(path).read()):
                remove_tree(path)


class NumberedStore:
    """Directories that are named by their jobs' ids, for jobs that get those before they start."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, job_id: str) -> Job | None:
        return JobDirectory(self._root / job_id).read()

    def ids(self) -> list[str]:
        names = (path.name for path in entries(self._root))
        return sorted((name for name in names if name.isascii() and name.isdigit()), key=int)

    def create(self, job_id: str) -> JobDirectory | None:
        """Make a job's directory. Return None if the id is taken."""
        directory = JobDirectory(make_directory(self._root) / job_id)
        try:
            directory.path.mkdir(0o700)
        except FileExistsError:
            return None
        directory.make()
        return directory

    def set_aside(self, job_id: str) -> None:
        """Give an old job a leading zero, as a site whose etcd was replaced gives its id again."""
        if (older := self._root / job_id).exists():
            self.set_aside(f"0{job_id}")
            older.rename(self._root / f"0{job_id}")

    def forget_expired(self, ids: list[str]) -> None:
        """Look at the oldest few. Each new job does, which keeps up at a constant cost."""
        oldest = (self._root / job_id for job_id in ids[:256])
        _forget_expired(oldest, lambda _, job: not job or not job.launcher_dir.exists())


class LinkedStore:
    """Directories that are named by UUIDs, on storage that a scheduler's hosts share.

    One is needed before there is an id, and a scheduler's job can hold several clusters in turn.
    A link under the job's id points to the latest. `cluster` is the name of a scheduler's cluster.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self) -> JobDirectory:
        import uuid

        directory = JobDirectory(self.root / "runs" / str(uuid.uuid4()))
        directory.make()
        return directory

    def link(self, job: Job) -> None:
        link = self._link_of(job)
        temporary = make_directory(link.parent) / f".{os.urandom(6).hex()}"
        temporary.symlink_to(f"../../runs/{job.cluster}")
        temporary.replace(link)

    def claim(self, job: Job, last: Job | None) -> bool:
        """Link the job in place of `last`, unless another cluster has been quicker."""
        make_directory((link := self._link_of(job)).parent)
        try:
            if last:
                Path(last.job_dir, "next").symlink_to(f"../{job.cluster}")
            else:
                link.symlink_to(f"../../runs/{job.cluster}")
        except FileExistsError:
            if last or link.exists():
                return False
        self.link(job)
        return True

    def note_neighbour(self, here: str, there: str) -> None:
        """Note that one cluster has sent a job to another, so that its listings include it."""
        (make_directory(self.root / "neighbours" / here) / there).touch()

    def neighbours(self, here: str) -> list[str]:
        return sorted(path.name for path in entries(self.root / "neighbours" / here))

    def find(self, cluster: str, job_id: str) -> Job | None:
        link = self.root / "ids" / cluster / job_id
        refresh(link.parent)
        directory = JobDirectory(link)
        return directory.read() or directory.read()  # the link may have moved between two files

    def started_tasks(self, cluster: str, array_id: str) -> Iterator[str]:
        names = (path.name for path in entries(self.root / "ids" / cluster))
        return (name for name in names if name.startswith(f"{array_id}_"))

    def everything(self) -> list[Job]:
        found = (JobDirectory(path).read() for path in entries(self.root / "runs"))
        return [job for job in found if job and job.id]

    def forget_expired(self, look_up: Callable[[Job], object]) -> None:
        """Look at a few directories. Each new job does, which keeps up at little cost.

        `look_up` asks the scheduler about an old job that has no result, and notes any.
        """
        import random

        def may_go(path: Path, job: Job | None) -> bool:
            if not job or not job.id:
                return True
            if job.state.ended and self._goes_on(job):  # which needs its scripts, and its logs
                os.utime(path)
                return False
            if not job.state.ended:
                os.utime(path)
                look_up(job)
            elif (link := self._link_of(job)).is_symlink() and link.readlink().name == path.name:
                link.unlink()
            return job.state.ended

        runs = entries(self.root / "runs")
        _forget_expired(random.sample(runs, min(len(runs), 32)), may_go)

    def latest(self, job: Job) -> Job:
        """The job that was last submitted in the place of this one's requeue, or else itself."""
        while successor := job.scheduler.successor and self.find(
            job.scheduler.cluster, job.scheduler.successor
        ):
            if successor.scheduler.submission != job.scheduler.submission:
                break
            job = successor
        return job

    def _goes_on(self, job: Job) -> bool:
        """Whether a later start of the job has yet to end."""
        last = self.find(job.scheduler.cluster, job.id) if job.scheduler.submission else None
        is_same = last and last.scheduler.submission == job.scheduler.submission
        return bool(last and is_same and not self.latest(last).state.ended)

    def _link_of(self, job: Job) -> Path:
        return self.root / "ids" / job.scheduler.cluster / job.id
