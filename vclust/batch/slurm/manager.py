"""Slurm behind the BatchManager's interface. Most is imported late, as `run` needs little."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.settings import Settings
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.job import Job, State
from ...model.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...system.directories import host_name, user_name
from ...system.files import entries
from ...system.job_records import latest_record
from ..cluster_dir import ClusterDirectory, cluster_path, job_directory_of, launcher_of
from ..control import request_cancel
from ..job_dir import JobDirectory
from ..manager import Allocation, BatchManager, Handover
from . import environment
from .store import Store, origin_of
from .tracker import Tracker, step_name

if TYPE_CHECKING:
    from ...keystore.board import Board
    from .starter import Starter

_ETCD_SECONDS = 5


class SlurmManager(BatchManager):
    name = "slurm"
    runs_here = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = Store(settings.job_dir / "slurm")
        self._tracker = Tracker(settings, self._store)
        self.has_site_networks = settings.batch.spank_plugin

    def refine(self, request: Request, script: bytes) -> Request:
        from .arguments import refine

        return refine(request, script)

    def check(self, request: Request) -> None:
        super().check(request)
        if request.core_set is not None:
            raise UsageError("--core-set is for the local backend; Slurm chooses a job's cores.")
        if self._settings.batch.spank_plugin:
            from ..etcd_access import EtcdAccess

            EtcdAccess(self._settings).check_password_file()
        if request.resource_set is not None:
            from ...config.networks import load_networks

            load_networks(request.resource_set)

    def allocate(self, request: Request, reporter: Reporter) -> Allocation:
        return self._starter().allocate(request, reporter)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        return self._starter().submit(request, handover, reporter)

    def adopt(self, arguments: list[str]) -> Allocation:
        self.sweep()  # on a compute node, no other command may come to do it
        return self._starter().adopt(Path(arguments[0]))

    def sweep(self) -> None:
        for cluster in ClusterDirectory.abandoned(entries(self._settings.local_dir / "launchers")):
            directory = job_directory_of(cluster.path)
            with suppress(VclustError, OSError):
                cluster.end_processes(self._settings.grace_period)
                job = directory and latest_record(directory.path)
                if directory and job:
                    directory.forget_key()
                if directory and job and not job.state.ended:
                    directory.write(job.as_lost(time.time()))
                cluster.remove()

    def present(self) -> str | None:
        return environment.job_id(os.environ)

    def find(self, job_id: str) -> Job | None:
        job = self._tracker.recorded(job_id)
        if job and job.state is not State.RUNNING:  # for that, `run` needs no call to Slurm
            with suppress(Unreachable):
                return self._tracker.current(job)[0]
        if not job and self._settings.batch.spank_plugin and job_id.isdigit():
            with suppress(Unreachable), self._board(None) as board:
                found = board.find(f"{job_id}@{self._settings.batch.slurm_cluster}")
                return found and self._as_slurm_knows_it(found)
        return job

    def jobs(self, ended: bool = False) -> list[Job]:
        return self._own(ended, Reporter())

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        own = self._own(ended, reporter) if user in (None, user_name()) else []
        is_running = any(job.state is State.RUNNING for job in own)
        if not self._settings.batch.spank_plugin or (user == user_name() and not is_running):
            return own
        try:
            with self._board(None) as board:
                listed = board.jobs(ended and user != user_name(), user)
        except Unreachable as error:
            if user not in (None, user_name()):
                raise
            reporter.notice(f"showing only your own records: {error}")
            return own
        suffix = f"@{self._settings.batch.slurm_cluster}"
        stale = {job.cluster for job in listed if job.state is State.STALE}
        others = [job for job in listed if job.user != user_name() and job.id.endswith(suffix)]
        own = [_stale(job) if job.cluster in stale else job for job in own]
        return own + list(map(self._as_slurm_knows_it, others))

    def inspect(self, job: Job, reporter: Reporter) -> tuple[Job, Placement | None]:
        from .keystore import registered

        if not job.local_dir:
            self.check_owner(job)
            with self._board(None) as board:
                return job, board.placement(job)
        try:
            job = self._tracker.current(job)[0]
        except Unreachable as error:
            reporter.notice(f"the job's state is unknown, so this is its last record: {error}")
        if job.state is State.RUNNING and not origin_of(job).is_array:
            with suppress(VclustError), self._board(job) as board:
                known = board.find(registered(self._settings, job).id)
                job = _stale(job) if known and known.state is State.STALE else job
        with suppress(VclustError):
            if job.state is not State.PENDING:
                return job, self.directory(job).read_placement()
        return job, None

    def directory(self, job: Job) -> JobDirectory:
        if not job.local_dir:
            raise UsageError(f"job {job.label} is {job.user}'s. Run this as them.")
        if origin_of(job).is_array:
            raise UsageError(f"job {job.id} is an array. Name one task, as in {job.id}_1.")
        return JobDirectory(Path(job.job_dir))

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

    def cancel(self, job: Job) -> None:
        origin = origin_of(job) if job.local_dir else None
        if origin and not origin.is_borrowed:
            # scancel ends the VMs with the job's command, which is promised time to use them.
            with suppress(VclustError):
                if not origin.is_array and self._tracker.current(job)[0].state is State.RUNNING:
                    return self._ask_launcher(job)
            return self._tracker.slurm(origin.cluster).cancel(job.id)
        self.check_owner(job)  # the allocation may not be vclust's to cancel
        with suppress(Unreachable):
            self._ask_launcher(job)
        return None

    def _ask_launcher(self, job: Job) -> None:
        if job.local_dir and origin_of(job).launcher_host == host_name():
            request_cancel(job)
            self._signal_launcher(job, signal.SIGCONT)
        else:
            with self._board(job) as board:
                board.request_cancel(job)

    def kill(self, job: Job, force: bool) -> None:
        if not job.local_dir:
            raise VclustError(f"job {job.id} does not answer. To end it all, run: scancel {job.id}")
        origin = origin_of(job)
        slurm = self._tracker.slurm(origin.cluster)
        if not origin.is_borrowed:
            slurm.cancel(job.id)
            return
        if step := slurm.steps().get(step_name(job)):
            slurm.cancel(step)
        if origin.launcher_host == host_name():
            self._signal_launcher(job, signal.SIGKILL)
        self._store.note_outcome(job.as_lost(time.time()))

    def wait(self, job: Job, timeout: float | None) -> Job:
        if not job.local_dir:
            from .keystore import registered

            with self._board(None) as board:
                ended = board.await_end(registered(self._settings, job), timeout)
                return self._as_slurm_knows_it(ended)
        for latest, is_released in self._tracker.follow(job, timeout):
            if is_released:
                return latest
        raise TimeoutError

    def _starter(self) -> "Starter":
        from .starter import Starter

        return Starter(self._settings, self._store, self._tracker)

    def _own(self, ended: bool, reporter: Reporter) -> list[Job]:
        try:
            return self._tracker.listing(ended)
        except Unreachable as error:
            reporter.notice(f"states are unknown, so these are the jobs' last records: {error}")
            return [job for job in self._tracker.on_record() if ended or not job.state.ended]

    @contextmanager
    def _board(self, job: Job | None) -> Iterator["Board"]:
        from .keystore import open_board

        board = open_board(self._settings, job, _ETCD_SECONDS)
        with closing(board.client):
            yield board

    def _as_slurm_knows_it(self, registered: Job) -> Job:
        notes = {"cluster": self._settings.batch.slurm_cluster}
        return replace(
            registered, id=registered.id.partition("@")[0], backend=self.name, scheduler=notes
        )

    @staticmethod
    def _signal_launcher(job: Job, number: int) -> None:
        if launcher := launcher_of(cluster_path(job)):
            launcher.send_signal(number)


def _stale(job: Job) -> Job:
    return replace(job, state=State.STALE) if job.state is State.RUNNING else job
