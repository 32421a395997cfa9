"""Starts, finds and ends the jobs that run on this machine."""

import signal
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.batch import BatchSettings
from ...config.settings import Settings
from ...jobs.cluster_dir import ClusterDirectory, clear_abandoned, job_in, launcher_paths
from ...jobs.directory import JobDirectory
from ...jobs.reconcile import Liveness, Observation, reconcile
from ...jobs.record import Job
from ...jobs.store import NumberedStore
from ...keystore.faults import EtcdFull
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.hosts.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import UnknownOption
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.files import remove_tree
from ..manager import BatchManager, Handover, HeadStart, with_heartbeat

if TYPE_CHECKING:
    from .allocation import LocalAllocation
    from .head_start import LocalHeadStart
    from .registrar import Registrar

_GONE = Observation(launcher=Liveness.GONE)


class LocalManager(BatchManager):
    name = "local"
    runs_here = True
    is_fallback = False  # it keeps a site's jobs in the user's private etcd

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._is_site = bool(settings.batch.endpoints)
        self.has_resource_sets = bool(settings.batch.setup_helper)
        # A site counts its ids by itself.
        jobs = settings.job_dir / ("site-jobs" if self._is_site else "jobs")
        self.store = NumberedStore(jobs / host_name())
        self.head_start: LocalHeadStart | None = None

    @cached_property
    def registrar(self) -> "Registrar":
        from .registrar import open_registrar

        return open_registrar(self.settings, self.access)

    @cached_property
    def _fallback(self) -> "LocalManager":
        """The manager of the jobs that begin while the site's etcd is full."""
        manager = LocalManager(replace(self.settings, batch=BatchSettings(type=self.name)))
        manager.store, manager.is_fallback = self.store, True
        return manager

    def manager_of(self, job: Job | None) -> "LocalManager":
        return self._fallback if job and job.has_own_etcd and self._is_site else self

    def check(self, request: Request) -> None:
        if request.scheduler_args:
            raise UnknownOption(request.scheduler_args[0])
        super().check(request)
        if request.resource_set is not None:
            from ...config.networks import load_networks

            if load_networks(request.resource_set):
                raise UsageError(
                    f"the resource set {request.resource_set} has networks across hosts, which "
                    "need a site that has vclust's Slurm plugin."
                )
        self._place(request)

    def expect(self, request: Request) -> HeadStart:
        from .head_start import LocalHeadStart

        if self._is_site or self.settings.batch.setup_helper:  # the agent starts in a cgroup
            return HeadStart()
        has_vms = request.definition.partition(":")[0] != "host"  # a guess, for what it loads
        self.head_start = LocalHeadStart(self.settings, has_vms)
        return self.head_start

    def allocate(self, request: Request, reporter: Reporter) -> "LocalAllocation":
        return self._create(request, None, reporter)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        from .. import outputs

        patterns = outputs.checked_patterns(handover, request.name)
        allocation = self._create(request, handover, reporter)
        try:
            allocation.detach(handover, patterns)
        except KeyboardInterrupt:  # its launcher may run already, and nobody has its id
            with ignored(VclustError):
                self.cancel(allocation.job)
            raise
        return allocation.job

    def adopt(self, arguments: list[str]) -> "LocalAllocation":
        from .allocation import LocalAllocation

        return LocalAllocation.adopt(self, arguments)

    def find(self, job_id: str) -> Job | None:
        if not (job_id.isascii() and job_id.isdigit() and len(job_id) < 20):
            return None
        found = next((job for job in self.recorded() if job.id == job_id), None)
        found = found or _observed(self.store.find(job_id))
        if found or not self._is_site:
            return found
        with self._status() as status:
            return status.find(job_id)

    def jobs(self, ended: bool = False, reporter: Reporter | None = None) -> list[Job]:
        launched = filter(None, map(job_in, launcher_paths(self.settings)))
        records = [JobDirectory.of(job).read() for job in launched if job.backend == self.name]
        records += map(self.store.find, self.store.ids() if ended else ())
        jobs = {job.cluster: job for job in map(_observed, records) if job}
        listed = (job for job in jobs.values() if ended or not job.state.ended)
        return sorted(listed, key=lambda job: job.order)

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        own, registered = super().survey(user, ended, reporter), list[Job]()
        try:
            if self._is_site or any(map(self._has_heartbeat, own)):
                with self._status() as status:
                    registered = status.jobs(ended and self._is_site, user)
        except Unreachable as error:
            if self._is_site and user != user_name():
                raise
            reporter.notice(f"showing only this host's own records: {error}")
        jobs = {(job.id, job.cluster): job for job in own}
        for job in registered:
            key = job.id, job.cluster
            if key in jobs:
                jobs[key] = with_heartbeat(jobs[key], job)
            elif self._is_site:
                jobs[key] = self._own_record(job) or job
        return [job for job in jobs.values() if ended or not job.state.ended]

    def directory(self, job: Job) -> JobDirectory:
        if not job.has_directory:
            raise UsageError(
                f"job {job.label} is {job.user}'s, on {job.host}.", "Run this there, as them."
            )
        return super().directory(job)

    def await_start(self, job: Job, reporter: Reporter) -> Job:
        from ...jobs.launcher_link import follow_start, report

        with ignored(Unreachable):
            for news in follow_start(job):
                report(news, reporter)
            return JobDirectory.of(job).read() or job
        return self.wait(job, None)

    def cancel(self, job: Job) -> None:
        super().cancel(job)
        if not job.has_directory and job.host == host_name() and self.registrar.confines:
            self.registrar.release_orphans(dry_run=False)  # its launcher may be dead already

    def kill(self, job: Job, force: bool) -> None:
        if job.has_directory:
            self._signal_launcher(job, signal.SIGKILL)
        else:
            self.registrar.reap(self.find(job.id) or job, force)

    def sweep(self) -> None:
        clear_abandoned(launcher_paths(self.settings), self.settings.grace_period, self.unregister)

    def unregister(self, cluster: str, job: Job | None, has_record: bool) -> None:
        """Release in etcd a cluster whose launcher is gone."""
        if job and not has_record:  # it never got as far as being a job
            remove_tree(Path(job.job_dir))
        self.manager_of(job).registrar.release(cluster, job, keep_record=has_record)

    def release_orphans(self, dry_run: bool) -> list[str]:
        from ...keystore.keys import JOBS

        if not self._is_site and not (self.settings.local("etcd") / "data").exists():
            return []
        private = self._fallback.release_orphans(dry_run) if self._is_site else []
        return private + [JOBS + job_id for job_id in self.registrar.release_orphans(dry_run)]

    def _create(
        self, request: Request, handover: Handover | None, reporter: Reporter
    ) -> "LocalAllocation":
        from .allocation import LocalAllocation

        try:
            return LocalAllocation.create(self, request, self._place(request), handover)
        except EtcdFull:
            from ..pci_devices import pools_for

            if not self._is_site or (self.has_resource_sets and pools_for(request)):
                raise
        reporter.notice(
            "the site's etcd is full, so this job uses your private one: other users do not see "
            "it, it has no cpuset, and its cores are reserved only among such jobs of yours"
        )
        return self._fallback._create(request, handover, reporter)

    def _place(self, request: Request) -> Placement:
        from ...keystore.server.private import find_etcd
        from .placement import check_cores, demand_of, place

        if not self._is_site:
            find_etcd(self.settings)
        started = (job for job in self.jobs() if job.state is not State.PENDING)
        placements = (self.directory(job).read_placement() for job in started)
        promised = sum(slot.memory for placement in placements for slot in placement.slots)
        placement = place(request, host_name(), promised)
        if not self.settings.batch.setup_helper:  # else that knows which cores may be had
            check_cores(demand_of(request, placement.vm_count, may_wait=False))
        return placement

    def _await_release(self, job: Job, timeout: float | None) -> Job:
        if cluster := ClusterDirectory.take(job.launcher_dir, timeout):
            with closing(cluster):
                cluster.clear(self.settings.grace_period, self.unregister)
        if not (record := self.directory(job).read()):
            raise VclustError(f"the record of job {job.id} in {job.job_dir} is gone.")
        return reconcile(record, _GONE)

    def _has_heartbeat(self, job: Job) -> bool:
        from ...keystore.server.private import PrivateServer

        # A private etcd is not worth starting for this; a launcher will start it again.
        return not job.state.ended and (self._is_site or PrivateServer(self.settings).running)

    def _own_record(self, registered: Job) -> Job | None:
        """The record of a job that began or ended here between two readings."""
        if (registered.user, registered.host) != (user_name(), host_name()):
            return None
        found = _observed(self.store.find(registered.id))
        return found if found and found.cluster == registered.cluster else None


def _observed(job: Job | None) -> Job | None:
    """Reconcile a job with this host, where a launcher's directory lasts until its result."""
    if not job or job.state.ended or job.launcher_dir.exists():
        return job
    record = JobDirectory.of(job).read()
    return record and reconcile(record, _GONE)
