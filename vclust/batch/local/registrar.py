"""Registers local jobs and gives them cores: through the setup helper at a site, or directly."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.record import LAUNCHERS, Job
from ...keystore.job_values import identity_of, status_of
from ...keystore.values import Result
from ...model.errors import Cause, Denied, Unreachable, VclustError
from ...model.hosts import cores
from ...model.hosts.cores import WAITING, Claim, Core, CoresTaken, Demand
from ...model.states import State
from ...privileged.messages import Admitted, Create, Delete, DeviceDemand, Resume
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.machine import resources, topology
from .. import sudo
from ..etcd_access import EtcdAccess

if TYPE_CHECKING:
    from ...keystore.client import Client

_FALLBACK_IDS = 9_000_000  # a private etcd's ids at a site are above this, clear of the site's own


class Application(NamedTuple):
    job: Job  # with no id yet
    demand: Demand
    memory: int | None  # MiB for the whole job, or no limit
    highest_id: int  # among the job directories
    # Told the job, with its id, as soon as that is known. False asks for another id.
    on_id: Callable[[Job], bool]
    devices: DeviceDemand | None = None


class Registrar(ABC):
    confines: bool  # whether the launcher is moved into a cgroup, which its children inherit

    def __init__(self, settings: Settings, access: EtcdAccess) -> None:
        self._settings = settings
        self._access = access

    @abstractmethod
    def register(self, application: Application, as_launcher: bool) -> Admitted: ...

    @abstractmethod
    def resume(self, job: Job, demand: Demand) -> Admitted:
        """Take a registered job over as its launcher, or see if its turn has come."""

    @abstractmethod
    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        """Register again a job that still runs, and that etcd has lost."""

    @abstractmethod
    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None: ...

    @abstractmethod
    def reap(self, job: Job, force: bool) -> None:
        """Release a job that is known only from etcd, and does not end by itself."""

    @abstractmethod
    def release_orphans(self, dry_run: bool) -> list[str]:
        """Release this host's jobs whose directory is gone, and return their ids."""

    def _orphans(self, client: "Client") -> list[Job]:
        from ...keystore.job_status import JobStatus

        return list(filter(self._is_orphan, JobStatus(client).jobs(user=user_name())))

    def _is_orphan(self, job: Job) -> bool:
        """Whether its directory is gone. At a site, a live job may have another local directory."""
        return (
            (job.host, job.user) == (host_name(), user_name())
            and not (self._settings.local(LAUNCHERS) / job.cluster).exists()
            and (job.state is State.STALE or not self._access.is_site)
        )


def open_registrar(settings: Settings, access: EtcdAccess) -> Registrar:
    return (HelperRegistrar if settings.batch.setup_helper else DirectRegistrar)(settings, access)


class HelperRegistrar(Registrar):
    """Asks the site's setup helper."""

    confines = True

    def register(self, application: Application, as_launcher: bool) -> Admitted:
        job, demand = application.job, application.demand
        self._access.check_password_file()
        request = Create(
            cluster=job.cluster,
            name=job.name,
            definition=job.short_definition,
            time_limit=job.time_limit,
            vm_count=demand.vm_count,
            cpus=demand.each,
            core_set=demand.core_set,
            exclusive=demand.exclusive,
            may_wait=demand.may_wait,
            memory=application.memory,
            enter=as_launcher,
            devices=application.devices,
        )
        answer = sudo.create(self._settings.batch, request)
        if answer.password:
            self._access.keep_password(answer.password)
        if not application.on_id(replace(job, id=answer.id)):
            raise VclustError(f"the directory of job {answer.id} is in use.", "Try again.")
        return answer

    def resume(self, job: Job, demand: Demand) -> Admitted:
        return sudo.create(self._settings.batch, Resume(job.cluster, job.id))

    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        """Do nothing: its id may be another job's by now, so it runs on unlisted."""

    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None:
        result = None
        if job:
            started_at = int(job.started_at) if job.started_at else None
            result = Result(job.state, job.exit_status, status_of(job).reason, started_at)
        with ignored(Unreachable):  # the helper has kept the result, and tells etcd later
            sudo.delete(self._settings.batch, Delete(cluster, result=result))

    def reap(self, job: Job, force: bool) -> None:
        sudo.delete(self._settings.batch, Delete(job.cluster, job.id, force))

    def release_orphans(self, dry_run: bool) -> list[str]:
        if not dry_run:  # the helper also finds other users' jobs, which a dry run cannot see
            return sudo.init(self._settings.batch).swept
        with closing(self._access.connect(self._access.brief_seconds)) as client:
            return [job.id for job in self._orphans(client)]


class DirectRegistrar(Registrar):
    """Writes the registry in etcd as the user."""

    confines = False

    def register(self, application: Application, as_launcher: bool) -> Admitted:
        from ...keystore.registry import NameTaken, Registry

        demand, machine = application.demand, _machine()
        with closing(self._access.connect()) as client:
            registry = Registry(client)
            base = _FALLBACK_IDS if application.job.has_own_etcd else 0

            def next_id() -> str:
                return str(base + int(registry.next_id(max(0, application.highest_id - base))))

            job = replace(application.job, id=next_id())
            while not application.on_id(job):  # ids only rise, so this passes those that are taken
                job = replace(job, id=next_id())
            neighbours = registry.claims(job.host) if demand.core_set else []
            choose = partial(cores.choose, job.id, machine, demand, neighbours=neighbours)
            try:
                claim = registry.register(identity_of(job), choose, demand.considers)
            except (NameTaken, CoresTaken):
                self._release_orphans(client)
                claim = registry.register(identity_of(job), choose, demand.considers)
            with ignored(VclustError):
                registry.tidy()
        return Admitted(job.id, claim.kind == WAITING, cores.shares(machine, claim, demand))

    def resume(self, job: Job, demand: Demand) -> Admitted:
        from ...keystore.registry import Registry

        machine = _machine()
        with closing(self._access.connect()) as client:
            self._release_orphans(client)
            choose = partial(cores.choose, job.id, machine, demand)
            claim = Registry(client).reserve(identity_of(job), choose)
        return Admitted(job.id, claim.kind == WAITING, cores.shares(machine, claim, demand))

    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        from ...keystore.registry import Registry

        machine = _machine()
        held = tuple(index for index, core in enumerate(machine) if cpus.intersection(core.cpus))
        claim = Claim(job.id, cores.EXCLUSIVE if demand.exclusive else cores.SHARED, held)
        if not held:
            claim = Claim(job.id, WAITING, tuple(cores.candidates(machine, demand)))
        Registry(client).register(identity_of(job), lambda _: claim, ())

    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None:
        if job:
            with closing(self._access.connect(self._access.brief_seconds)) as client:
                self._release(client, job, keep_record)

    def reap(self, job: Job, force: bool) -> None:
        if job.state is not State.STALE or not (force or self._is_orphan(job)):
            raise Denied(
                f"job {job.id} does not end, and only its launcher on {job.host} can end it.",
                "If it shows as stale and you know that it is gone, run: vclust cancel --force "
                f"{job.id}",
                Cause.LAUNCHER,
            )
        self.release(job.cluster, job)

    def _release(self, client: "Client", job: Job, keep_record: bool = True) -> None:
        from ...keystore.registry import LINGER_SECONDS, Registry

        # A private etcd stops when idle, and its leases start afresh with it.
        linger = LINGER_SECONDS if self._access.is_site else 0
        Registry(client).release(identity_of(job), status_of(job), linger, keep_record)

    def release_orphans(self, dry_run: bool) -> list[str]:
        with closing(self._access.connect(self._access.brief_seconds)) as client:
            return [job.id for job in (self._orphans if dry_run else self._release_orphans)(client)]

    def _release_orphans(self, client: "Client") -> list[Job]:
        orphans = self._orphans(client)
        for job in orphans:
            self._release(client, job)
        return orphans


def _machine() -> list[Core]:
    return topology.cores(resources.allowed_cpus())
