"""What `vclust-setup init`, `create` and `delete` do, for a request that has passed its schema."""

import re
from functools import partial
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from ..config.batch import BatchSettings
from ..keystore.job_status import JobStatus
from ..keystore.registry import CLUSTER_KEYS_SECONDS, Registry
from ..model import cores
from ..model.cores import WAITING, Claim, Demand
from ..model.errors import Denied, UsageError, VclustError
from ..model.states import State
from ..system import resources
from ..system.debug_log import ignored
from ..system.directories import host_name
from . import markers
from .caller import Caller
from .cgroups import Origin, Unkillable, origin_of
from .markers import CGROUP_PREFIX, Marker, locked_marker
from .requests import job_of
from .users import connect, password_for

MAX_JOBS = 1000  # of one user on one host
_LOCK_SECONDS = 60
_SWEEP_SECONDS = 2  # one user's stuck process must not hold up the jobs of others

Message = dict[str, Any]


class Helper:
    def __init__(self, site: BatchSettings, caller: Caller) -> None:
        self._site = site
        self._caller = caller
        self._client = connect(site)
        self._registry = Registry(self._client)
        self._claims: list[Claim] = []  # of this host, as the sweep found them

    def init(self, request: Message) -> Message:
        swept = self._sweep()
        self._registry.tidy()
        return {"swept": swept} | self._password(request.get("rejected", False))

    def create(self, request: Message) -> Message:
        """Register a job, and with `enter` move the caller into its cgroup.

        A request that names a `job` goes on with that one: for its launcher to enter, or to see
        whether its turn has come.
        """
        if self._site.type != "local":
            raise Denied(f"through sudo, the helper serves `type: local`, not {self._site.type}.")
        self._caller.refuse_if_scheduled()
        origin = self._origin()
        if "job" not in request:
            cores.candidates(resources.cores(origin.cpus), _demand(request))
        self._check_owner(markers.peek(request["cluster"]))
        self._sweep()
        with locked_marker(request["cluster"], _LOCK_SECONDS) as marker:
            self._check_owner(marker)
            if "job" in request:
                return self._resume(marker, request, origin)
            if marker.uid is not None:
                raise UsageError("that cluster has a job already.")
            try:
                return self._begin(marker, request, origin)
            except BaseException:
                with ignored(VclustError, OSError):  # else a later sweep finishes it
                    self._tear_down(marker, spare_caller=True, keep_record=False)
                raise

    def delete(self, request: Message) -> Message:
        """The launcher names only its cluster, so that this works while etcd is away."""
        if "job" in request and self._delete_elsewhere(request):
            return {}
        with locked_marker(request["cluster"], _LOCK_SECONDS) as marker:
            self._check_owner(marker, root_may=True)
            if marker.job and "result" in request and not marker.job.state.ended:
                result = request["result"] | {"state": State(request["result"]["state"])}
                marker.save(job=to_builtins(replace(marker.job, **result)))
            if marker.uid is not None:
                self._tear_down(marker, spare_caller=marker.launcher == self._caller.process)
        if "job" in request:
            self._sweep()
        with ignored(VclustError):
            self._registry.tidy()
        return {}

    def _check_owner(self, marker: Marker | None, root_may: bool = False) -> None:
        uid = self._caller.uid
        if marker and marker.uid not in (None, uid) and (uid or not root_may):
            raise Denied("that cluster belongs to another user.")

    def _origin(self) -> Origin:
        """From inside one of their jobs, a user starts the next where that one began."""
        origin = origin_of(self._caller.process.pid)
        inside = re.fullmatch(rf".*/{CGROUP_PREFIX}([0-9a-f-]{{36}})", origin.homes[0])
        outer = markers.peek(inside[1]) if inside else None
        if outer and outer.origin and outer.cgroups and outer.uid == self._caller.uid:
            is_inside = [str(path) for path in outer.cgroups.paths] == origin.homes
            return outer.origin if is_inside else origin
        return origin

    def _begin(self, marker: Marker, request: Message, origin: Origin) -> Message:
        if sum(other.uid == self._caller.uid for other in markers.peek_all()) >= MAX_JOBS:
            raise UsageError(f"you have reached the limit of {MAX_JOBS} jobs on this host.")
        answer = self._password()
        job = job_of(request, self._registry.next_id(), self._caller.user, request["vm_count"])
        marker.save(
            uid=self._caller.uid,
            launcher=self._caller.process,
            job=to_builtins(job),
            request=request,
        )
        demand = _demand(request)
        machine = resources.cores(origin.cpus)
        choose = partial(cores.choose, job.id, machine, demand, neighbours=self._claims)
        claim = self._registry.register(job, choose, demand.considers)
        return answer | self._settle(marker, claim, origin, request["enter"])

    def _resume(self, marker: Marker, request: Message, origin: Origin) -> Message:
        job = marker.job
        if not job or job.id != request["job"] or job.state.ended:
            raise UsageError(f"job {request['job']} is not registered on this host any more.")
        if marker.origin and marker.launcher != self._caller.process:
            raise Denied(f"job {job.id} has a launcher already.")
        marker.save(launcher=self._caller.process)
        choose = partial(
            cores.choose, job.id, resources.cores(origin.cpus), _demand(marker.request)
        )
        return self._settle(marker, self._registry.reserve(job, choose), origin, enter=True)

    def _settle(self, marker: Marker, claim: Claim, origin: Origin, enter: bool) -> Message:
        machine, entering = resources.cores(origin.cpus), enter and not marker.origin
        if not all(0 <= core < len(machine) and machine[core].cpus for core in claim.cores):
            raise VclustError("the job's cores are not all in the caller's cpuset.")
        if entering:
            marker.save(origin=origin)
        if cgroups := marker.cgroups:
            if entering:
                cgroups.make(marker.request["memory"])
            cgroups.confine(cores.cpus_of(machine, claim.cores))
            if entering:
                cgroups.admit(self._caller.process)
        shares = cores.shares(machine, claim, _demand(marker.request))
        return {"id": claim.job, "waiting": claim.kind == WAITING, "shares": shares}

    def _delete_elsewhere(self, request: Message) -> bool:
        """Check the owner of a job. Return True if it was another host's, and is now released."""
        board = JobStatus(self._client)
        job = board.find(request["job"])
        if not job or job.cluster != request["cluster"]:
            raise UsageError(f"there is no job {request['job']} with that cluster.")
        if self._caller.uid and job.user != self._caller.user:
            raise Denied(f"job {job.id} belongs to {job.user}.")
        if job.host == host_name() or job.state.ended:
            return False
        if job.state is not State.STALE:
            raise Denied(f"job {job.id} runs on {job.host}, and its heartbeat has not lapsed.")
        if not request.get("force"):
            raise Denied(
                f"job {job.id} is stale, but only {job.host} can tell whether it has ended.",
                f"If you know that it has, run: vclust cancel --force {job.id}",
            )
        self._registry.release(job, CLUSTER_KEYS_SECONDS)
        return True

    def _tear_down(
        self, marker: Marker, spare_caller: bool, keep_record: bool = True, timeout: float = 30
    ) -> None:
        if cgroups := marker.cgroups:
            cgroups.remove(
                [self._caller.process, *self._caller.sudo] if spare_caller else [], timeout
            )
        marker.save(launcher=None, origin=None)  # should etcd be away, a sweep does the rest
        if marker.job:
            self._registry.release(marker.job, CLUSTER_KEYS_SECONDS, keep_record)
        marker.remove()

    def _sweep(self) -> list[str]:
        """Release jobs whose launcher is dead. One that is starting has a live one, or the lock."""
        swept = []
        for orphan in filter(_is_orphan, markers.peek_all()):
            with ignored(TimeoutError, Unkillable), locked_marker(orphan.name, 0) as marker:
                if (job := marker.job) and _is_orphan(marker):
                    self._tear_down(marker, spare_caller=False, timeout=_SWEEP_SECONDS)
                    swept.append(job.id)
        self._claims = self._registry.claims(host_name())
        marked = markers.peek_all()  # read second, as a marker is written first
        known = {job.id for marker in marked if (job := marker.job)}
        for claim in self._claims:
            job = None if claim.job in known else self._registry.live(claim.job)
            if job and job.host == host_name():
                self._registry.release(job, CLUSTER_KEYS_SECONDS)
                swept.append(job.id)
        return swept

    def _password(self, verify: bool = False) -> Message:
        if self._site.auth_type != "password" or not self._caller.uid:
            return {}
        return {"password": password_for(self._site, self._client, self._caller.user, verify)}


def _is_orphan(marker: Marker) -> bool:
    return not (marker.launcher and marker.launcher.alive)


def _demand(request: Message) -> Demand:
    core_set = None if request["core_set"] is None else tuple(request["core_set"])
    flags = request["exclusive"], request["may_wait"]
    return Demand(request["vm_count"], request["cpus"], core_set, *flags, spread=True)
