"""What `vclust-setup init`, `create` and `delete` do, for a request that has passed its schema."""

import re
from contextlib import suppress
from functools import partial
from resource import RLIMIT_MEMLOCK, prlimit
from socket import gethostname

from ..config.site import SiteSettings
from ..keystore import keys, values
from ..keystore.registry import Registry
from ..model.errors import Denied, UsageError, VclustError
from ..model.hosts import cores
from ..model.hosts.cores import WAITING, Claim, Demand
from ..system.machine import topology
from . import markers, pci
from .caller import Caller
from .cgroups import PREFIX, JobCgroups, Unkillable, origin_of
from .markers import Marker, Origin, locked_marker
from .messages import Admitted, Create, Delete, Init, Initialised, Lent, Resume
from .requests import job_of
from .trust import Trust, load_resources
from .users import connect, password_for

MAX_JOBS = 1000  # of one user on one host
_LOCK_SECONDS = 60
_SWEEP_SECONDS = 2  # one user's stuck process must not hold up the jobs of others


class Helper:
    def __init__(self, site: SiteSettings, caller: Caller) -> None:
        self._site = site
        self._caller = caller
        self._store = connect(site)
        self._registry = Registry(self._store)
        self._claims: list[Claim] = []  # of this host, as the sweep found them

    def init(self, request: Init) -> Initialised:
        swept = self._sweep()
        self._registry.tidy()
        return Initialised(swept, self._password(request.rejected))

    def create(self, request: Create | Resume) -> Admitted:
        if self._site.type != "local":
            raise Denied(f"through sudo, the helper serves `type: local`, not {self._site.type}.")
        self._caller.refuse_if_scheduled()
        origin = self._origin()
        if isinstance(request, Create):
            cores.candidates(topology.cores(origin.cpus), _demand(request))
        self._check_owner(markers.peek(request.cluster))
        self._sweep()
        with locked_marker(request.cluster, _LOCK_SECONDS) as marker:
            self._check_owner(marker)
            if isinstance(request, Resume):
                return self._resume(marker, request.job, origin)
            if marker.notes.uid is not None:
                raise UsageError("that cluster has a job already.")
            try:
                return self._begin(marker, request, origin)
            except BaseException:
                with suppress(VclustError, OSError):  # else a later sweep finishes it
                    self._tear_down(marker, spare_caller=True, keep_record=False)
                raise

    def delete(self, request: Delete) -> None:
        if request.job and self._delete_elsewhere(request.job, request):
            return
        with locked_marker(request.cluster, _LOCK_SECONDS) as marker:
            self._check_owner(marker, root_may=True)
            notes, result = marker.notes, request.result
            if notes.job and result and not marker.status.has_ended:
                marker.save(job=values.fields_of(notes.job, result))
            if notes.uid is not None:
                self._tear_down(marker, spare_caller=notes.launcher == self._caller.process)
        if request.job:
            self._sweep()
        with suppress(VclustError):
            self._registry.tidy()

    def _check_owner(self, marker: Marker | None, root_may: bool = False) -> None:
        uid = self._caller.uid
        if marker and marker.notes.uid not in (None, uid) and (uid or not root_may):
            raise Denied("that cluster belongs to another user.")

    def _origin(self) -> Origin:
        """Where the caller's job goes. From inside one of their jobs, it goes beside that one."""
        origin = origin_of(self._caller.process.pid)
        inside = re.fullmatch(rf".*/{PREFIX}([0-9a-f-]{{36}})", origin.homes[0])
        outer = markers.peek(inside[1]) if inside else None
        if outer and outer.notes.uid == self._caller.uid and (cgroups := JobCgroups.of(outer)):
            is_inside = [str(path) for path in cgroups.paths] == origin.homes
            return (is_inside and outer.notes.origin) or origin
        return origin

    def _begin(self, marker: Marker, request: Create, origin: Origin) -> Admitted:
        caller, demand = self._caller, _demand(request)
        if sum(other.notes.uid == caller.uid for other in markers.peek_all()) >= MAX_JOBS:
            raise UsageError(f"you have reached the limit of {MAX_JOBS} jobs on this host.")
        password = self._password()
        job = job_of(request, self._registry.next_id(), caller.user, request.vm_count)
        marker.save(uid=caller.uid, launcher=caller.process, job=job, request=request)
        machine = topology.cores(origin.cpus)
        choose = partial(cores.choose, job.id, machine, demand, neighbours=self._claims)
        claim = self._registry.register(job, choose, demand.considers)
        shares = self._confine(marker, request, claim, origin, request.enter)
        lent = self._lend(marker, request, claim)
        return Admitted(job.id, claim.kind == WAITING, shares, password, lent)

    def _resume(self, marker: Marker, job_id: str, origin: Origin) -> Admitted:
        job, request = marker.notes.job, marker.notes.request
        has_ended = marker.status.has_ended or marker.notes.is_over
        if not job or not request or job.id != job_id or has_ended:
            raise UsageError(f"job {job_id} is not registered on this host any more.")
        if marker.notes.origin and marker.notes.launcher != self._caller.process:
            raise Denied(f"job {job.id} has a launcher already.")
        marker.save(launcher=self._caller.process)
        choose = partial(cores.choose, job.id, topology.cores(origin.cpus), _demand(request))
        claim = self._registry.reserve(job, choose)
        shares = self._confine(marker, request, claim, origin, enter=True)
        lent = self._lend(marker, request, claim)
        return Admitted(job.id, claim.kind == WAITING, shares, devices=lent)

    def _lend(self, marker: Marker, request: Create, claim: Claim) -> Lent:
        """Give a job its PCI devices once it has its cores, and let its launcher lock memory."""
        if (demand := request.devices) and claim.kind != WAITING:
            if not marker.notes.devices:
                pools = load_resources(Trust(), demand.resource_set).devices
                marker.save(devices=pci.lend(marker, self._caller.uid, pools, demand.vms[0]))
            is_due = marker.notes.devices and marker.notes.origin and not marker.notes.memlock
            if is_due and self._caller.process.alive:
                marker.save(memlock=prlimit(self._caller.process.pid, RLIMIT_MEMLOCK))
                pci.allow_locking(self._caller.process.pid, demand.memory)
        return marker.notes.devices

    def _confine(
        self, marker: Marker, request: Create, claim: Claim, origin: Origin, enter: bool
    ) -> list[tuple[int, ...]]:
        """Keep the job's cgroup to its cores, and return the CPUs of each rank."""
        machine, entering = topology.cores(origin.cpus), enter and not marker.notes.origin
        if not all(0 <= core < len(machine) and machine[core].cpus for core in claim.cores):
            raise VclustError("the job's cores are not all in the caller's cpuset.")
        if entering:
            marker.save(origin=origin)
        if cgroups := JobCgroups.of(marker):
            if entering:
                cgroups.make(request.memory)
            cgroups.confine(cores.cpus_of(machine, claim.cores))
            if entering:
                cgroups.admit(self._caller.process)
        return cores.shares(machine, claim, _demand(request))

    def _delete_elsewhere(self, job_id: str, request: Delete) -> bool:
        """Check the owner of a job. Return True if it was another host's, and is now released."""
        live = self._registry.identity(keys.JOBS + job_id)
        job = live or self._registry.identity(keys.ended(job_id))
        if not job or job.cluster != request.cluster:
            raise UsageError(f"there is no job {job_id} with that cluster.")
        if self._caller.uid and job.user != self._caller.user:
            raise Denied(f"job {job.id} belongs to {job.user}.")
        if job.host == gethostname() or not live:
            return False
        present = self._store.read(keys.status(job.user, job.id), keys.heartbeat(job.user, job.id))
        if not values.is_stale(job, present):
            raise Denied(f"job {job.id} runs on {job.host}, and its heartbeat has not lapsed.")
        if not request.force:
            raise Denied(
                f"job {job.id} is stale, but only {job.host} can tell whether it has ended.",
                f"If you know that it has, run: vclust cancel --force {job.id}",
            )
        self._registry.release(job, values.Status())
        return True

    def _tear_down(
        self, marker: Marker, spare_caller: bool, keep_record: bool = True, timeout: float = 30
    ) -> None:
        if cgroups := JobCgroups.of(marker):
            spared = [self._caller.process, *self._caller.sudo] if spare_caller else []
            cgroups.remove(spared, timeout)
        if marker.notes.memlock and (launcher := marker.notes.launcher) and launcher.alive:
            prlimit(launcher.pid, RLIMIT_MEMLOCK, marker.notes.memlock)
        marker.save(launcher=None, origin=None, is_over=True)  # a sweep can do the rest
        pci.take_back()
        if marker.notes.job:
            self._registry.release(marker.notes.job, marker.status, keep_record=keep_record)
        marker.remove()

    def _sweep(self) -> list[str]:
        """Release jobs whose launcher is dead. One that is starting has a live one, or the lock."""
        swept = []
        pci.take_back()
        for orphan in filter(_is_orphan, markers.peek_all()):
            with suppress(TimeoutError, Unkillable), locked_marker(orphan.name, 0) as marker:
                if (job := marker.notes.job) and _is_orphan(marker):
                    self._tear_down(marker, spare_caller=False, timeout=_SWEEP_SECONDS)
                    swept.append(job.id)
        self._claims = self._registry.claims(gethostname())
        marked = markers.peek_all()  # read second, as a marker is written first
        known = {job.id for marker in marked if (job := marker.notes.job)}
        for claim in self._claims:
            job = None if claim.job in known else self._registry.identity(keys.JOBS + claim.job)
            if job and job.host == gethostname():
                self._registry.release(job, values.Status())
                swept.append(job.id)
        return swept

    def _password(self, verify: bool = False) -> str | None:
        if self._site.auth_type != "password" or not self._caller.uid:
            return None
        return password_for(self._site, self._store, self._caller.uid, verify)


def _is_orphan(marker: Marker) -> bool:
    return not (marker.notes.launcher and marker.notes.launcher.alive)


def _demand(request: Create) -> Demand:
    flags = request.exclusive, request.may_wait
    return Demand(request.vm_count, request.cpus, request.core_set, *flags, spread=True)
