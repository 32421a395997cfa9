"""What a BatchManager does under any scheduler. Most is imported late, as `run` needs little."""

import signal
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.settings import Settings
from ...jobs.cluster_dir import clear_abandoned, cluster_path, launcher_of
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Unreachable, VclustError
from ...model.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.files import entries
from ..manager import Allocation, BatchManager, Handover
from .store import Store, origin_of
from .tracker import Tracker

if TYPE_CHECKING:
    from ...keystore.client import Client
    from ...keystore.job_status import JobStatus
    from .starter import Starter

_ETCD_SECONDS = 5


class ScheduledManager(BatchManager):
    runs_here = False
    _tracker: Tracker

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = Store(settings.job_dir / self.name)

    def allocate(self, request: Request, reporter: Reporter) -> Allocation:
        return self._starter().allocate(request, reporter)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        return self._starter().submit(request, handover, reporter)

    def adopt(self, arguments: list[str]) -> Allocation:
        self.sweep()  # on a compute node, no other command may come to do it
        return self._starter().adopt(Path(arguments[0]))

    def sweep(self) -> None:
        launchers = entries(self._settings.local_dir / "launchers")
        clear_abandoned(launchers, self._settings.grace_period)

    def find(self, job_id: str) -> Job | None:
        job = self._tracker.recorded(job_id)
        if job and job.state is not State.RUNNING:  # for that, `run` need not ask the scheduler
            with ignored(Unreachable):
                return self._tracker.current(job)[0]
        return job

    def recorded(self) -> list[Job]:
        return [job for job in self._store.everything() if not job.state.ended]

    def jobs(self, ended: bool = False) -> list[Job]:
        return self._own(ended, Reporter())

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        return self._own(ended, reporter) if user in (None, user_name()) else []

    def inspect(self, job: Job, reporter: Reporter) -> tuple[Job, Placement | None]:
        try:
            job = self._tracker.current(job)[0]
        except Unreachable as error:
            reporter.notice(f"the job's state is unknown, so this is its last record: {error}")
        with ignored(VclustError):
            if job.state is not State.PENDING:
                return job, self.directory(job).read_placement()
        return job, None

    def directory(self, job: Job) -> JobDirectory:
        return JobDirectory(Path(job.job_dir))

    def open_store(self, job: Job, timeout: float = 20) -> "Client":
        from .keystore import open_board

        self.check_owner(job)
        return open_board(self._settings, job, timeout).client

    def await_start(self, job: Job, reporter: Reporter) -> Job:
        reason = ""
        for job, _ in self._tracker.follow(job, None):  # noqa: B020
            if job.state is State.PENDING and job.reason not in ("", reason):
                reporter.notice(f"job {job.label} is pending: {(reason := job.reason)}")
            if job.state.ended or job.started_at:
                break
            reporter.progress(f"job {job.label} is {job.state}")
        for text in self.directory(job).read_notices():
            reporter.notice(text)
        return job

    def wait(self, job: Job, timeout: float | None) -> Job:
        for latest, is_released in self._tracker.follow(job, timeout):
            if is_released:
                return latest
        raise TimeoutError

    @abstractmethod
    def _starter(self) -> "Starter": ...

    def _ask_launcher(self, job: Job) -> None:
        if job.local_dir and origin_of(job).launcher_host == host_name():
            from ...jobs.launcher_link import request_cancel

            request_cancel(job)
            self._signal_launcher(job, signal.SIGCONT)
        else:
            with self._board(job) as board:
                board.request_cancel(job)

    def _own(self, ended: bool, reporter: Reporter) -> list[Job]:
        try:
            return self._tracker.listing(ended)
        except Unreachable as error:
            reporter.notice(f"states are unknown, so these are the jobs' last records: {error}")
            return [job for job in self._tracker.on_record() if ended or not job.state.ended]

    @contextmanager
    def _board(self, job: Job | None) -> Iterator["JobStatus"]:
        from .keystore import open_board

        board = open_board(self._settings, job, _ETCD_SECONDS)
        with closing(board.client):
            yield board

    @staticmethod
    def _signal_launcher(job: Job, number: int) -> None:
        if launcher := launcher_of(cluster_path(job)):
            launcher.send_signal(number)
