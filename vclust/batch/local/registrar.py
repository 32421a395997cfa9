"""Whoever plays root for local jobs: the setup helper at a site, and else the user."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.record import Job
from ...model import cores
from ...model.cores import WAITING, Busy, Claim, Core, Demand
from ...model.errors import Denied, Unreachable, VclustError
from ...model.states import State
from ...system import resources
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ..etcd_access import EtcdAccess
from ..sudo import call_helper

if TYPE_CHECKING:
    from ...keystore.client import Client


class Admission(NamedTuple):
    waiting: bool
    shares: list[tuple[int, ...]]  # each rank's CPUs; one entry if they all have the same


class Application(NamedTuple):
    job: Job  # with no id yet
    demand: Demand
    memory: int | None  # MiB for the whole job, or no limit
    highest_id: int  # among the job directories
    # Told the job, with its id, as soon as that is known. False asks for another id.
    on_id: Callable[[Job], bool]


class Registrar(ABC):
    confines: bool  # whether the launcher is moved into a cgroup, which its children inherit

    def __init__(self, settings: Settings, access: EtcdAccess) -> None:
        self._settings = settings
        self._access = access

    @abstractmethod
    def register(self, application: Application, as_launcher: bool) -> Admission: ...

    @abstractmethod
    def resume(self, job: Job, demand: Demand) -> Admission:
        """As the launcher of a registered job: take it over, or see if its turn has come."""

    @abstractmethod
    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        """etcd has lost a job that still runs."""

    @abstractmethod
    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None: ...

    @abstractmethod
    def reap(self, job: Job, force: bool) -> None:
        """Release a job that is known only from etcd, and does not end by itself."""

    @abstractmethod
    def release_orphans(self, dry_run: bool) -> list[str]:
        """Those of this host whose directory is gone, which a sweep cannot find; by their ids."""

    def _orphans(self, client: "Client") -> list[Job]:
        from ...keystore.job_status import JobStatus

        return list(filter(self._is_orphan, JobStatus(client).jobs(user=user_name())))

    def _is_orphan(self, job: Job) -> bool:
        """A site's etcd may also list jobs that have another local directory."""
        return (
            (job.host, job.user) == (host_name(), user_name())
            and not (self._settings.local("clusters") / job.cluster).exists()
            and (job.state is State.STALE or not self._access.is_site)
        )


def open_registrar(settings: Settings, access: EtcdAccess) -> Registrar:
    return (Helper if settings.batch.setup_helper else DirectRegistrar)(settings, access)


class Helper(Registrar):
    confines = True

    def register(self, application: Application, as_launcher: bool) -> Admission:
        job, demand = application.job, application.demand
        self._access.check_password_file()
        request = {
            "cluster": job.cluster,
            "name": job.name,
            "definition": "".join(job.definition.split())[:1000],
            "time_limit": job.time_limit,
            "vm_count": demand.vm_count,
            "cpus": demand.each,
            "core_set": demand.core_set,
            "exclusive": demand.exclusive,
            "may_wait": demand.may_wait,
            "memory": application.memory,
            "enter": as_launcher,
        }
        answer = call_helper(self._settings.batch, "create", request)
        if "password" in answer:
            self._access.keep_password(answer["password"])
        if not application.on_id(replace(job, id=answer["id"])):
            raise VclustError(f"the directory of job {answer['id']} is in use.", "Try again.")
        return Admission(answer["waiting"], list(map(tuple, answer["shares"])))

    def resume(self, job: Job, demand: Demand) -> Admission:
        answer = call_helper(
            self._settings.batch, "create", {"cluster": job.cluster, "job": job.id}
        )
        return Admission(answer["waiting"], list(map(tuple, answer["shares"])))

    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        """Its id may be another job's by now, so it runs on unlisted."""

    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None:
        from ...keystore.records import status

        request: dict[str, object] = {"cluster": cluster}
        if job:
            result = status(job) | {"started_at": job.started_at and int(job.started_at)}
            request["result"] = {
                k: result[k] for k in ("state", "exit_status", "reason", "started_at")
            }
        with ignored(Unreachable):  # the helper has kept the result, and tells etcd later
            call_helper(self._settings.batch, "delete", request)

    def reap(self, job: Job, force: bool) -> None:
        request = {"cluster": job.cluster, "job": job.id, "force": force}
        call_helper(self._settings.batch, "delete", request)

    def release_orphans(self, dry_run: bool) -> list[str]:
        """The helper also finds other users', and their cgroups. A dry run cannot see those."""
        if not dry_run:
            return list(call_helper(self._settings.batch, "init", {})["swept"])
        with closing(self._access.connect(self._access.brief_seconds)) as client:
            return [job.id for job in self._orphans(client)]


class DirectRegistrar(Registrar):
    confines = False

    def register(self, application: Application, as_launcher: bool) -> Admission:
        from ...keystore.registry import NameTaken, Registry

        demand, machine = application.demand, _machine()
        with closing(self._access.connect()) as client:
            registry = Registry(client)
            job = replace(application.job, id=registry.next_id(application.highest_id))
            while not application.on_id(job):  # ids only rise, so this passes those that are taken
                job = replace(job, id=registry.next_id())
            neighbours = registry.claims(job.host) if demand.core_set else []
            choose = partial(cores.choose, job.id, machine, demand, neighbours=neighbours)
            try:
                claim = registry.register(job, choose, demand.considers)
            except (NameTaken, Busy):
                self._release_orphans(client)
                claim = registry.register(job, choose, demand.considers)
            with ignored(VclustError):
                registry.tidy()
        return Admission(claim.kind == WAITING, cores.shares(machine, claim, demand))

    def resume(self, job: Job, demand: Demand) -> Admission:
        from ...keystore.registry import Registry

        machine = _machine()
        with closing(self._access.connect()) as client:
            self._release_orphans(client)
            claim = Registry(client).reserve(job, partial(cores.choose, job.id, machine, demand))
        return Admission(claim.kind == WAITING, cores.shares(machine, claim, demand))

    def restore(self, client: "Client", job: Job, demand: Demand, cpus: set[int]) -> None:
        from ...keystore.registry import Registry

        machine = _machine()
        held = tuple(index for index, core in enumerate(machine) if cpus.intersection(core.cpus))
        claim = Claim(job.id, cores.EXCLUSIVE if demand.exclusive else cores.SHARED, held)
        if not held:
            claim = Claim(job.id, WAITING, tuple(cores.candidates(machine, demand)))
        Registry(client).register(job, lambda _: claim, ())

    def release(self, cluster: str, job: Job | None, keep_record: bool = True) -> None:
        from ...keystore.registry import Registry

        if job:
            with closing(self._access.connect(self._access.brief_seconds)) as client:
                Registry(client).release(job, self._linger, keep_record)

    def reap(self, job: Job, force: bool) -> None:
        if job.state is not State.STALE or not (force or self._is_orphan(job)):
            raise Denied(
                f"job {job.id} does not end, and only its launcher on {job.host} can end it.",
                "If it shows as stale and you know that it is gone, run: vclust cancel --force "
                f"{job.id}",
            )
        self.release(job.cluster, job)

    @property
    def _linger(self) -> int:
        """A private etcd stops when idle, and its leases start afresh with it."""
        from ...keystore.registry import CLUSTER_KEYS_SECONDS

        return CLUSTER_KEYS_SECONDS * self._access.is_site

    def release_orphans(self, dry_run: bool) -> list[str]:
        with closing(self._access.connect(self._access.brief_seconds)) as client:
            return [job.id for job in (self._orphans if dry_run else self._release_orphans)(client)]

    def _release_orphans(self, client: "Client") -> list[Job]:
        from ...keystore.registry import Registry

        orphans = self._orphans(client)
        for job in orphans:
            Registry(client).release(job, self._linger)
        return orphans


def _machine() -> list[Core]:
    return resources.cores(resources.allowed_cpus())
