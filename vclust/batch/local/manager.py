"""This machine behind the BatchManager's interface."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.cluster_dir import ClusterDirectory, cluster_path, job_directory_of, launcher_of
from ...jobs.directory import JobDirectory, JobStore
from ...jobs.record import Job
from ...model.errors import UnknownOption, Unreachable, UsageError, VclustError
from ...model.placement import Placement
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.files import entries
from ..manager import Allocation, BatchManager, Handover

if TYPE_CHECKING:
    from ...keystore.client import Client
    from ...keystore.job_status import JobStatus
    from .allocation import Host


class LocalManager(BatchManager):
    """Most is imported late, since `run` needs only to find a job in its directory."""

    name = "local"
    runs_here = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_site = bool(settings.batch.endpoints)
        # A site counts its ids by itself.
        jobs = settings.job_dir / ("site-jobs" if self._is_site else "jobs")
        self._store = JobStore(jobs / host_name())

    @cached_property
    def _host(self) -> "Host":
        from ..etcd_access import EtcdAccess
        from .allocation import Host
        from .registrar import open_registrar

        access = EtcdAccess(self._settings)
        authority = open_registrar(self._settings, access)
        return Host(self._settings, self._store, access, authority, self.sweep)

    def check(self, request: Request) -> None:
        if request.scheduler_args:
            raise UnknownOption(request.scheduler_args[0])
        super().check(request)
        self._place(request)

    def _place(self, request: Request) -> Placement:
        from ...keystore.server.private import find_etcd
        from .placement import check_cores, demand_of, place

        if not self._is_site:
            find_etcd(self._settings)
        started = (job for job in self.jobs() if job.state is not State.PENDING)
        placements = (self.directory(job).read_placement() for job in started)
        promised = sum(slot.memory for placement in placements for slot in placement.slots)
        placement = place(request, host_name(), promised)
        if not self._settings.batch.setup_helper:  # else that knows which cores may be had
            check_cores(demand_of(request, placement.vm_count, may_wait=False))
        return placement

    def allocate(self, request: Request, reporter: Reporter) -> Allocation:
        from .allocation import LocalAllocation

        return LocalAllocation.create(self._host, request, self._place(request), None)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        from .. import outputs
        from .allocation import LocalAllocation

        patterns = outputs.checked_patterns(handover, request.name)
        allocation = LocalAllocation.create(self._host, request, self._place(request), handover)
        allocation.detach(handover, patterns)
        return allocation.job

    def adopt(self, arguments: list[str]) -> Allocation:
        from .allocation import LocalAllocation

        return LocalAllocation.adopt(self._host, arguments)

    def sweep(self) -> None:
        for path in entries(self._settings.local("clusters")):
            with suppress(TimeoutError):
                self._clear(ClusterDirectory.take(path))

    def release_orphans(self, dry_run: bool) -> list[str]:
        from ...keystore.records import JOBS

        has_keys = self._is_site or (self._settings.local("etcd") / "data").exists()
        return (
            [JOBS + it for it in self._host.authority.release_orphans(dry_run)] if has_keys else []
        )

    def find(self, job_id: str) -> Job | None:
        if not (job_id.isascii() and job_id.isdigit() and len(job_id) < 20):
            return None
        for job in self.jobs():
            if job.id == job_id:
                return job
        found = self._read(self._store.directory(job_id))
        if found or not self._is_site:
            return found
        with self._board() as board:
            return board.find(job_id)

    def jobs(self, ended: bool = False) -> list[Job]:
        directories = map(job_directory_of, entries(self._settings.local("clusters")))
        known = [self._read(directory) for directory in directories if directory]
        if ended:
            known += [self._read(self._store.directory(i)) for i in self._store.ids()]
        jobs = {job.cluster: job for job in known if job and (ended or not job.state.ended)}
        return sorted(jobs.values(), key=lambda job: job.order)

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        own = self.jobs(ended) if user in (None, user_name()) else []
        registered: list[Job] = []
        try:
            if self._has_news(own):
                with self._board() as board:
                    registered = board.jobs(ended and self._is_site, user)
        except Unreachable as error:
            if self._is_site and user != user_name():
                raise
            reporter.notice(f"showing only this host's own records: {error}")
        jobs = {(job.id, job.cluster): job for job in own}
        for job in registered:
            key = job.id, job.cluster
            if key in jobs:
                jobs[key] = self._with_heartbeat(jobs[key], job)
            elif self._is_site:
                jobs[key] = self._own_record(job) or job
        listed = (job for job in jobs.values() if ended or not job.state.ended)
        return sorted(listed, key=lambda job: job.order)

    def inspect(self, job: Job, reporter: Reporter) -> tuple[Job, Placement | None]:
        if not job.local_dir:
            self.check_owner(job)
            with self._board() as board:
                return job, board.placement(job)
        if not job.state.ended and self._has_news([job]):
            with ignored(Unreachable), self._board() as board:
                job = self._with_heartbeat(job, board.find(job.id))
        return job, self.directory(job).read_placement()

    def directory(self, job: Job) -> JobDirectory:
        if not job.local_dir:
            raise UsageError(
                f"job {job.label} is {job.user}'s, on {job.host}.", "Run this there, as them."
            )
        return job_directory_of(cluster_path(job)) or self._store.directory(job.id)

    def open_store(self, job: Job, timeout: float = 20) -> "Client":
        self.check_owner(job)
        return self._host.access.connect(timeout)

    def await_start(self, job: Job, reporter: Reporter) -> Job:
        from ...jobs.launcher_link import follow_start, report

        with ignored(Unreachable):
            for news in follow_start(job):
                report(news, reporter)
            return job
        return self.wait(job, None)

    def cancel(self, job: Job) -> None:
        if not job.local_dir:
            self.check_owner(job)
            with self._board() as board:
                board.request_cancel(job)
            if job.host == host_name() and self._settings.batch.setup_helper:
                from ..sudo import call_helper

                call_helper(self._settings.batch, "init", {})  # its launcher may be dead already
            return
        from ...jobs.launcher_link import request_cancel

        request_cancel(job)
        if launcher := launcher_of(cluster_path(job)):
            launcher.send_signal(signal.SIGCONT)  # an `alloc` may have been suspended

    def kill(self, job: Job, force: bool) -> None:
        if not job.local_dir:
            self._host.authority.reap(self.find(job.id) or job, force)
        elif launcher := launcher_of(cluster_path(job)):
            launcher.send_signal(signal.SIGKILL)

    def wait(self, job: Job, timeout: float | None) -> Job:
        if not job.local_dir:
            with self._board() as board:
                return board.await_end(job, timeout)
        directory = self.directory(job)
        self._clear(ClusterDirectory.take(cluster_path(job), timeout))
        ended = self._read(directory)
        if not ended:
            raise VclustError(f"the record of job {job.id} in {directory.path} is gone.")
        return ended if ended.state.ended else ended.as_lost(None)

    def _clear(self, cluster: ClusterDirectory | None) -> None:
        if cluster:
            from .records import clear

            clear(self._settings, self._host.authority, cluster)

    @contextmanager
    def _board(self) -> Iterator["JobStatus"]:
        from ...keystore.job_status import JobStatus

        with closing(self._host.access.connect(self._host.access.brief_seconds)) as client:
            yield JobStatus(client)

    def _has_news(self, own: list[Job]) -> bool:
        """A private etcd is not worth starting for a listing; a launcher will start it again."""
        from ...keystore.server.private import PrivateServer

        is_busy = any(not job.state.ended for job in own)
        return self._is_site or (is_busy and PrivateServer(self._settings).running)

    def _own_record(self, registered: Job) -> Job | None:
        """For a job that began or ended here between two readings."""
        if (registered.user, registered.host) != (user_name(), host_name()):
            return None
        found = self._read(self._store.directory(registered.id))
        return found if found and found.cluster == registered.cluster else None

    @staticmethod
    def _with_heartbeat(job: Job, registered: Job | None) -> Job:
        is_stale = registered and registered.state is State.STALE and not job.state.ended
        return replace(job, state=State.STALE) if is_stale else job

    @staticmethod
    def _read(directory: JobDirectory) -> Job | None:
        job = directory.read()
        if job and not job.state.ended and not cluster_path(job).exists():
            job = directory.read()  # a launcher writes the result before it removes that
            if job and not job.state.ended:
                return job.as_lost(None)
        return job
