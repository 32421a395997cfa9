"""Starts and ends a user's Slurm jobs, and shows those of other users at a site."""

import os
import signal
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Cause, Unreachable, UsageError, VclustError
from ...model.findings import Finding
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...model.units import PortRange
from ...system.debug_log import ignored
from ...system.directories import user_name
from ..manager import Handover, Visit, with_heartbeat
from . import environment
from .commands import Slurm
from .configuration import configuration
from .jobs import SlurmJobs

if TYPE_CHECKING:
    from .allocation import SlurmAllocation


class SlurmManager(SlurmJobs):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._has_plugin = settings.batch.spank_plugin
        self.has_site_networks = self.has_resource_sets = self._has_plugin

    def refine(self, request: Request, script: bytes) -> Request:
        from .request.arguments import refine

        return refine(request, script)

    def is_array(self, request: Request) -> bool:
        from .request.arguments import Arguments

        return Arguments("sbatch", request, self.settings.batch.batch_args).has("array")

    def check(self, request: Request) -> None:
        super().check(request)
        if self._has_plugin:
            self.access.check_password_file()
        if request.resource_set is not None:
            from ...config.networks import load_networks

            load_networks(request.resource_set)

    def allocate(self, request: Request, reporter: Reporter) -> "SlurmAllocation":
        from .submission import allocate

        return allocate(self, request, reporter)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        from .submission import submit

        return submit(self, request, handover, reporter)

    def adopt(self, arguments: list[str]) -> "SlurmAllocation":
        from .submission import adopt

        self.sweep()  # on a compute node, no other command may come to do it
        script_env = environment.read_original(int(arguments[1])) if arguments[1:] else None
        return adopt(self, Path(arguments[0]), script_env, arguments[2:])

    def find(self, job_id: str) -> Job | None:
        job = super().find(job_id)
        if not job and self._has_plugin and job_id.isdigit():
            with ignored(Unreachable), self._status() as status:
                found = status.find(f"{job_id}@{self.settings.batch.slurm_cluster}")
                return next(iter(self._visible([found] if found else [])), None)
        return job

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        own = super().survey(user, ended, reporter)
        if not self._has_plugin or (user == user_name() and not any(map(self._beats_at_site, own))):
            return own
        if self.access.lacks_password() and os.getuid() and configuration(self.settings).hides_jobs:
            return own  # few jobs use the site's etcd there, so that is the usual case
        try:
            with self._status() as status:
                listed = status.jobs(ended and user != user_name(), user)
        except Unreachable as error:
            if user not in (None, user_name()):
                raise
            reporter.notice(f"showing only your own records: {error}")
            return own
        suffix, registered = f"@{self.settings.batch.slurm_cluster}", {j.cluster: j for j in listed}
        others = [job for job in listed if job.user != user_name() and job.id.endswith(suffix)]
        own = [with_heartbeat(job, registered.get(job.cluster)) for job in own]
        try:
            return own + self._visible(others)
        except Unreachable as error:
            reporter.notice(f"showing only your own records: {error}")
            return own

    def directory(self, job: Job) -> JobDirectory:
        if not job.has_directory:
            raise UsageError(f"job {job.label} is {job.user}'s.", "Run this as them.")
        if job.scheduler.is_array:
            raise UsageError(f"job {job.id} is an array.", f"Name one task, as in {job.id}_1.")
        return super().directory(job)

    def cancel(self, job: Job) -> None:
        if not job.has_directory or job.scheduler.is_borrowed:  # not vclust's to scancel
            with ignored(Unreachable):
                super().cancel(job)
            return
        if job.scheduler.saves:  # it may be between two starts
            with ignored(OSError):
                submitted = JobDirectory(Path(job.scheduler.submission))
                submitted.cancel_mark(job.scheduler.first_id or job.id).touch()
            job = self._reread(job)
        # scancel ends the VMs with the job's command, which is promised time to use them.
        with ignored(VclustError):
            if not job.scheduler.is_array and self.current(job).state is State.RUNNING:
                super().cancel(job)
                return
        self._scancel(job)

    def kill(self, job: Job, force: bool) -> None:
        if not job.has_directory:
            raise VclustError(
                f"job {job.id} does not answer.",
                f"To end it all, run: scancel {job.id}",
                Cause.LAUNCHER,
            )
        if not job.scheduler.is_borrowed:
            self._scancel(job)
            return
        if step := (slurm := self.slurm(job.scheduler.cluster)).step_of(job):
            slurm.cancel(step)
        self._signal_launcher(job, signal.SIGKILL)
        self.directory(job).write_outcome(job.as_lost(time.time()))

    def write_off(self, job: Job) -> bool:
        from ...jobs.launcher_link import answers

        if not (job.has_directory and self._is_elsewhere(job)) or answers(job):
            return False
        JobDirectory.of(job).write_outcome(job.as_lost(time.time()))
        return True

    def release_ended(self, job: Job) -> None:
        if not job.has_directory:
            return
        with ignored(Unreachable):
            self.note_end(job)
            if self.current(job).scheduler.is_held:
                self._scancel(job)

    def addresses(self, hosts: Sequence[str]) -> dict[str, str]:
        return Slurm().addresses(hosts)

    @property
    def ports(self) -> PortRange | None:
        return super().ports or configuration(self.settings).ports

    def explain_delay(self, job: Job) -> str:
        hosts = self.slurm(job.scheduler.cluster).completing(job.id)
        return hosts and (
            f"Slurm is ending job {job.label}, and has no answer from {hosts} yet. A host may be "
            f"cut off, or its epilog slow. To wait on, run: vclust wait {job.id}"
        )

    def diagnose(self) -> Iterable[Finding]:
        from .checks import check

        return check(self.settings)

    def diagnose_site(self, options: Sequence[str]) -> Iterable[Finding]:
        from .checks import check_site

        return check_site(self.settings, options)

    def visit(
        self, argv: Sequence[str], hosts: str | None, options: Sequence[str]
    ) -> dict[str, Visit]:
        from .checks import visit

        return visit(argv, hosts, [*self.settings.batch.batch_args, *options])

    def _has_heartbeat(self, job: Job) -> bool:
        return job.state is State.RUNNING and not job.scheduler.is_array

    def _beats_at_site(self, job: Job) -> bool:
        hosts = JobDirectory.of(job).endpoints.read() if self._has_heartbeat(job) else None
        return bool(hosts and not hosts[0].etcd_port)

    def _visible(self, registered: list[Job]) -> list[Job]:
        """Those of other users' jobs that squeue would show too."""
        jobs = list(map(self._from_registered, registered))
        if not jobs or not os.getuid() or not configuration(self.settings).hides_jobs:
            return jobs
        shown = Slurm().visible_jobs()
        return [job for job in jobs if job.id in shown]

    def _from_registered(self, registered: Job) -> Job:
        job = replace(registered, id=registered.id.partition("@")[0], backend=self.name)
        return job.noting(cluster=self.settings.batch.slurm_cluster)

    def _is_elsewhere(self, job: Job) -> bool:
        """Whether the job went to a namesake of this cluster, and this one does not list it."""
        return self._is_of_a_namesake(job) and not self._rows(job)

    def _scancel(self, job: Job) -> None:
        if self._is_elsewhere(job):
            raise UsageError(
                f"job {job.label} is in another Slurm cluster of this name.",
                f"Cancel it where the controller is {job.scheduler.cell}. If that has been "
                "replaced, and the job is gone, add --force.",
            )
        self.slurm(job.scheduler.cluster).cancel(job.id, *self._successors(job))
