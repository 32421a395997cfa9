"""The host-local directory of a launcher or a node agent, and the clean-up after one is killed.

Its process holds a lock on it for as long as it lives.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..config.settings import Settings
from ..model.errors import VclustError
from ..system.debug_log import ignored
from ..system.files import acquire, entries, remove_tree
from ..system.handles import Handle
from ..system.processes import marked, terminate
from ..system.records import read_record, write_record
from .directory import JobDirectory
from .reconcile import Liveness, Observation, reconcile
from .record import LAUNCHERS, Job

NODE_SOCKET = "node"  # for clients' commands
CONTROL_SOCKET = "control"  # for the launcher's calls to the node agent
LAUNCHER_SOCKET = "launcher"
_RECORD = "cluster.json"

# Releases a cluster in etcd, given its UUID, any job that it has, and whether that has a record.
Unregister = Callable[[str, Job | None, bool], None]


class _Launcher(Struct):
    job: Job
    job_dir: str
    launcher: Handle | None
    session: int


def job_in(cluster: Path) -> Job | None:
    """The job of the launcher that has this directory, as it was when that began."""
    record = read_record(cluster / _RECORD, _Launcher)
    return replace(record.job, job_dir=record.job_dir) if record else None


def launcher_of(cluster: Path) -> Handle | None:
    record = read_record(cluster / _RECORD, _Launcher)
    return record.launcher if record else None


def launcher_paths(settings: Settings) -> list[Path]:
    """This host's launchers' directories, with those that release 0.1.0 has left elsewhere."""
    return [*entries(settings.local(LAUNCHERS)), *entries(settings.local_dir / "launchers")]


def clear_abandoned(
    launchers: Iterable[Path], grace: float, unregister: Unregister | None = None
) -> None:
    """Finish the work of those launchers that have been killed."""
    for cluster in ClusterDirectory.abandoned(launchers):
        cluster.clear(grace, unregister)


def clear_dead_agents(local_dir: Path) -> None:
    """Remove the directories of this host's node agents that have been killed.

    What they had started goes too, unless their launcher is here, which ends it in good order.
    """
    for abandoned in ClusterDirectory.abandoned(entries(local_dir / "nodes")):
        if not (local_dir / LAUNCHERS / abandoned.path.name).exists():
            abandoned.end_processes(0)
        abandoned.remove()


class ClusterDirectory:
    """A cluster's directory on this host, with its lock held."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.lock = lock

    @classmethod
    def create(cls, root: Path, name: str | None = None) -> "ClusterDirectory":
        import uuid

        for _ in range(10):  # a sweep can take it in the moment before it is locked
            path = root / (name or str(uuid.uuid4()))
            path.mkdir(0o700, exist_ok=True)
            with suppress(TimeoutError):
                if created := cls.take(path):
                    return created
        raise VclustError(f"cannot make a directory in {root} that stays.")

    @classmethod
    def abandoned(cls, paths: Iterable[Path]) -> Iterator["ClusterDirectory"]:
        """Yield the directories that nobody holds. Each is held until the next is asked for."""
        for path in paths:
            with suppress(TimeoutError):
                if taken := cls.take(path):
                    try:
                        yield taken
                    finally:
                        taken.close()

    @classmethod
    def take(cls, path: Path, timeout: float | None = 0) -> "ClusterDirectory | None":
        """Lock a directory. Return None if it is gone, and raise TimeoutError if it is held."""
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

    def record(self, job: Job) -> None:
        """Write what a sweep needs, should this process be killed."""
        record = _Launcher(job, job.job_dir, Handle.of(os.getpid()), os.getsid(0))
        write_record(self.path / _RECORD, record, durable=False)

    def clear(self, grace: float, unregister: Unregister | None) -> None:
        """Finish the work of a launcher that is gone. After a failure, a later command does.

        Only a scheduler's job needs no `unregister`. Without it, any other is left alone.
        """
        with ignored(VclustError, OSError):
            job, known = job_in(self.path), None
            is_scheduled = job and job.is_scheduled
            if not is_scheduled and not unregister:
                return
            self.end_processes(grace)
            if job:
                directory, now = JobDirectory.of(job), time.time()
                known = directory.read()
                directory.forget_key()
                job = reconcile(known or job, Observation(launcher=Liveness.GONE, gone_at=now))
                if known and job != known:
                    with ignored(VclustError):  # it shows as lost all the same
                        directory.write(job)
            if unregister and not is_scheduled:
                unregister(self.path.name, job, bool(known))
            self.remove()

    def processes(self) -> set[Handle]:
        record = read_record(self.path / _RECORD, _Launcher)
        return marked(self.path.name, record.session if record else 0)

    def end_processes(self, grace: float) -> None:
        terminate(self.processes, grace)
        for name in (NODE_SOCKET, CONTROL_SOCKET, LAUNCHER_SOCKET):
            (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        remove_tree(self.path)

    def close(self) -> None:
        """Let go of the lock."""
        os.close(self.lock)
