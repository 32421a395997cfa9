"""A cluster's host-local directory. Its launcher holds a lock on it for as long as it lives."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import to_builtins

from ..model.errors import VclustError
from ..system.codec import convert
from ..system.debug_log import ignored
from ..system.files import acquire, entries, remove_tree
from ..system.processes import Handle, marked, terminate
from ..system.records import read_record, write_record
from .directory import JobDirectory
from .record import Job
from .record_files import latest_record

NODE_SOCKET = "node"  # for clients' commands
CONTROL_SOCKET = "control"  # for the launcher's calls to the node agent
LAUNCHER_SOCKET = "launcher"
_RECORD = "cluster.json"


def _new_uuid() -> str:
    import uuid

    return str(uuid.uuid4())


def cluster_path(job: Job) -> Path:
    return Path(job.local_dir, "launchers" if job.job_dir else "clusters", job.cluster)


def job_directory_of(cluster: Path) -> JobDirectory | None:
    record = read_record(cluster / _RECORD)
    return JobDirectory(Path(record["job_dir"])) if record else None


def launcher_of(cluster: Path) -> Handle | None:
    record = read_record(cluster / _RECORD)
    return Handle(*record["launcher"]) if record else None


def clear_abandoned(launchers: Iterable[Path], grace: float) -> None:
    """Finish for those launchers of a scheduler's jobs that have been killed on this host."""
    for cluster in ClusterDirectory.abandoned(launchers):
        with ignored(VclustError, OSError):
            directory = job_directory_of(cluster.path)
            cluster.end_processes(grace)
            if directory and (job := latest_record(directory.path)):
                directory.forget_key()
                if not job.state.ended:
                    directory.write(job.as_lost(time.time()))
            cluster.remove()


def clear_dead_agents(local_dir: Path) -> None:
    """Remove the directories of this host's node agents that have been killed.

    What they had started goes too, unless their launcher is here, which ends it in good order.
    """
    for abandoned in ClusterDirectory.abandoned(entries(local_dir / "nodes")):
        if not (local_dir / "launchers" / abandoned.path.name).exists():
            abandoned.end_processes(0)
        abandoned.remove()


class ClusterDirectory:
    """Having one means holding its lock."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.lock = lock

    @classmethod
    def create(cls, root: Path, name: str | None = None) -> "ClusterDirectory":
        for _ in range(10):  # a sweep can take it in the moment before it is locked
            path = root / (name or _new_uuid())
            path.mkdir(0o700, exist_ok=True)
            with suppress(TimeoutError):
                if created := cls.take(path):
                    return created
        raise VclustError(f"cannot make a directory in {root} that stays.")

    @classmethod
    def abandoned(cls, paths: Iterable[Path]) -> Iterator["ClusterDirectory"]:
        """Those that nobody holds. Each is held until the next is asked for."""
        for path in paths:
            with suppress(TimeoutError):
                if taken := cls.take(path):
                    try:
                        yield taken
                    finally:
                        taken.unlock()

    @classmethod
    def take(cls, path: Path, timeout: float | None = 0) -> "ClusterDirectory | None":
        """None if it is gone. Raise TimeoutError if somebody holds it."""
        try:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        acquired = acquire(lock, timeout)
        if acquired and path.exists():
            return cls(path, lock)
        os.close(lock)
        if not acquired:
            raise TimeoutError
        return None

    def record(self, job: Job, directory: JobDirectory) -> None:
        """What a sweep needs, should this process be killed."""
        record = {
            "job": to_builtins(job),
            "job_dir": str(directory.path),
            "launcher": Handle.of(os.getpid()),
            "session": os.getsid(0),
        }
        write_record(self.path / _RECORD, record, durable=False)

    def recorded_job(self) -> Job | None:
        record = read_record(self.path / _RECORD)
        return convert(record["job"], Job) if record else None

    def processes(self) -> set[Handle]:
        return marked(self.path.name, (read_record(self.path / _RECORD) or {}).get("session", 0))

    def end_processes(self, grace: float) -> None:
        terminate(self.processes, grace)
        for name in (NODE_SOCKET, CONTROL_SOCKET, LAUNCHER_SOCKET):
            (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        remove_tree(self.path)

    def unlock(self) -> None:
        os.close(self.lock)
