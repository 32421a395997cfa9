"""Slurm behind the BatchManager's interface. Most is imported late, as `run` needs little."""

import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.findings import Finding
from ...model.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ..manager import Visit
from ..scheduled.manager import ScheduledManager
from ..scheduled.store import origin_of
from . import environment
from .tracker import SlurmTracker, step_name

if TYPE_CHECKING:
    from .starter import SlurmStarter


class SlurmManager(ScheduledManager):
    name = "slurm"
    _tracker: SlurmTracker

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tracker = SlurmTracker(settings, self._store)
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

    def diagnose(self) -> Iterable[Finding]:
        from .checks import check

        return check(self._settings)

    def visit(
        self, argv: Sequence[str], hosts: str | None, options: Sequence[str]
    ) -> dict[str, Visit]:
        from .checks import visit

        return visit(argv, hosts, [*self._settings.batch.batch_args, *options])

    def present(self) -> str | None:
        return environment.job_id(os.environ)

    def find(self, job_id: str) -> Job | None:
        job = super().find(job_id)
        if not job and self._settings.batch.spank_plugin and job_id.isdigit():
            with ignored(Unreachable), self._board(None) as board:
                found = board.find(f"{job_id}@{self._settings.batch.slurm_cluster}")
                return found and self._as_slurm_knows_it(found)
        return job

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        own = super().survey(user, ended, reporter)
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
        from ..scheduled.keystore import registered

        if not job.local_dir:
            self.check_owner(job)
            with self._board(None) as board:
                return job, board.placement(job)
        job, placement = super().inspect(job, reporter)
        if job.state is State.RUNNING and not origin_of(job).is_array:
            with ignored(VclustError), self._board(job) as board:
                known = board.find(registered(self._settings, job).id)
                job = _stale(job) if known and known.state is State.STALE else job
        return job, placement

    def directory(self, job: Job) -> JobDirectory:
        if not job.local_dir:
            raise UsageError(f"job {job.label} is {job.user}'s.", "Run this as them.")
        if origin_of(job).is_array:
            raise UsageError(f"job {job.id} is an array.", f"Name one task, as in {job.id}_1.")
        return super().directory(job)

    def cancel(self, job: Job) -> None:
        origin = origin_of(job) if job.local_dir else None
        if origin and not origin.is_borrowed:
            # scancel ends the VMs with the job's command, which is promised time to use them.
            with ignored(VclustError):
                if not origin.is_array and self._tracker.current(job)[0].state is State.RUNNING:
                    return self._ask_launcher(job)
            return self._tracker.slurm(origin.cluster).cancel(job.id)
        self.check_owner(job)  # the allocation may not be vclust's to cancel
        with ignored(Unreachable):
            self._ask_launcher(job)
        return None

    def kill(self, job: Job, force: bool) -> None:
        if not job.local_dir:
            raise VclustError(
                f"job {job.id} does not answer.", f"To end it all, run: scancel {job.id}"
            )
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

    def explain_delay(self, job: Job) -> str:
        hosts = self._tracker.slurm(origin_of(job).cluster).completing(job.id)
        return hosts and (
            f"Slurm is ending job {job.label}, and has no answer from {hosts} yet. A host may be "
            f"cut off, or its epilog slow. To wait on, run: vclust wait {job.id}"
        )

    def wait(self, job: Job, timeout: float | None) -> Job:
        if not job.local_dir:
            from ..scheduled.keystore import registered

            with self._board(None) as board:
                ended = board.await_end(registered(self._settings, job), timeout)
                return self._as_slurm_knows_it(ended)
        return super().wait(job, timeout)

    def _starter(self) -> "SlurmStarter":
        from .starter import SlurmStarter

        return SlurmStarter(self._settings, self._store, self._tracker)

    def _as_slurm_knows_it(self, registered: Job) -> Job:
        notes = {"cluster": self._settings.batch.slurm_cluster}
        return replace(
            registered, id=registered.id.partition("@")[0], backend=self.name, scheduler=notes
        )


def _stale(job: Job) -> Job:
    return replace(job, state=State.STALE) if job.state is State.RUNNING else job
