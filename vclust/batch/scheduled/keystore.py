"""A job's place in etcd: the site's where Slurm has the plugin, and else one of the job's own."""

import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Unreachable, VclustError
from ...model.placement import Placement
from ...system.debug_log import ignored
from ...system.directories import user_name
from ..etcd_access import EtcdAccess
from .store import origin_of

if TYPE_CHECKING:
    from ...keystore.heartbeat import Heartbeat
    from ...keystore.job_status import JobStatus

_RETRY_SECONDS = 5


def registered(settings: Settings, job: Job) -> Job:
    """Under the id that etcd knows, where local jobs and other Slurm clusters have theirs too."""
    return replace(job, id=f"{origin_of(job).number or job.id}@{settings.batch.slurm_cluster}")


def open_board(settings: Settings, job: Job | None, timeout: float = 20) -> "JobStatus":
    from ...keystore import keys
    from ...keystore.client import Client
    from ...keystore.connection import Connection
    from ...keystore.endpoints import JobEndpoint
    from ...keystore.job_status import JobStatus

    hosts = JobDirectory(Path(job.job_dir)).read_endpoints() if job and job.job_dir else []
    if job and hosts and hosts[0].etcd_port:
        endpoint = JobEndpoint(hosts[0].address, hosts[0].etcd_port, Path(job.job_dir))
        return JobStatus(Client(Connection(endpoint, timeout), keys.receipts(user_name())))
    if not settings.batch.spank_plugin:
        raise Unreachable("the job's etcd has not started yet.")
    return JobStatus(EtcdAccess(settings).connect(timeout))


class StatusPublisher:
    """A launcher's threads that speak to etcd. The cluster never waits for them."""

    def __init__(
        self,
        settings: Settings,
        job: Job,
        placement: Placement,
        on_end: Callable[[lifecycle.Ending], None],
    ) -> None:
        self._settings = settings
        self._latest = registered(settings, job), placement
        self._on_end = on_end
        self._lock = threading.Lock()
        self._can_connect, self._beating, self._stopped = (threading.Event() for _ in range(3))
        self._heartbeat: Heartbeat | None = None
        self._watching: JobStatus | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def connect(self) -> None:
        """The job's etcd, or its registration and the user's password, are there now."""
        self._can_connect.set()

    def update(self, job: Job, placement: Placement) -> None:
        with self._lock:
            self._latest = registered(self._settings, job), placement
            if self._heartbeat:
                self._heartbeat.update(*self._latest)

    def flush(self, seconds: float) -> None:
        if self._can_connect.is_set() and self._beating.wait(seconds) and self._heartbeat:
            self._heartbeat.flush(seconds)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            self._can_connect.set()
            if self._heartbeat:
                self._heartbeat.stop()
            if self._watching:
                self._watching.client.connection.interrupt()

    def _run(self) -> None:
        if self._settings.batch.spank_plugin:  # its result will be awaited, so gRPC loads early
            __import__("vclust.keystore.job_status")
        self._can_connect.wait()
        while not self._stopped.is_set():
            with ignored(VclustError, OSError):
                self._beat()
                return self._await_cancel()
            self._beating.set()
            self._stopped.wait(_RETRY_SECONDS)
        return None

    def _beat(self) -> None:
        from ...keystore.heartbeat import Heartbeat

        if self._heartbeat:
            return
        board = open_board(self._settings, self._latest[0])
        if not self._settings.batch.spank_plugin:
            self._register(board)
        with self._lock:
            if not self._stopped.is_set():
                self._heartbeat = Heartbeat(board, *self._latest, lambda _: None)
        self._beating.set()

    def _register(self, board: "JobStatus") -> None:
        """In the job's own etcd, the user plays root."""
        from ...keystore.registry import Registry

        Registry(board.client).enrol(self._latest[0])

    def _await_cancel(self) -> None:
        board = open_board(self._settings, self._latest[0])
        with closing(board.client):
            with self._lock:
                self._watching = board
            if not self._stopped.is_set():
                board.await_cancel(self._latest[0])
                self._on_end(lifecycle.cancelled())
