"""`vclust-setup step-create` and `step-delete`, which only the SPANK plugin runs.

Slurm says who the user is, in the arguments; the request on stdin is the user's. The plugin has
made the step's marker, and runs `step-delete` for as long as that is there. No cgroup is made, and
no process is moved. Hosts that have nothing to tell etcd do not load gRPC.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, chain, pairwise, starmap
from pathlib import Path
from socket import gethostname
from typing import TYPE_CHECKING, NamedTuple

from ..config.site import SiteSettings
from ..config.site_networks import Network
from ..keystore.faults import EtcdFull
from ..keystore.values import Identity, encode
from ..model.errors import Denied, UsageError, VclustError
from ..model.hosts.counts import MAX_RANKS, parse_counts
from ..system.codec import convert
from ..system.handles import Handle
from . import audit, devices, pci
from .caller import user_of
from .markers import Marker, locked_marker, peek_all
from .messages import CreateStep, DeviceDemand, Handover, HostNetwork, Lent
from .requests import job_of, parse_request
from .trust import Trust, load_resources, load_site

if TYPE_CHECKING:
    from ..keystore.steps import Step
    from ..keystore.store import Store

MARKERS = Path("/run/vclust-steps")  # spank/marker.c has it too
MAX_TAPS = 1000  # a bridge has 1,023 ports
MAX_STEPS = 8  # of one job on one host
_LOCK_SECONDS = 10
_MEETING_SECONDS = 600  # as srun waits for a host that runs its Prolog. The launcher may end it
_RELEASE_SECONDS = 5  # for etcd: the node is held meanwhile, and a later sweep can finish
_LOGIN_SECONDS = 0.25  # for each host that logs in at once: etcd spends 0.1 s on a password


class StepHost(NamedTuple):
    """One host's place in a step, and the step's owner, as Slurm gives them."""

    marker: str  # JOB.STEP
    uid: int
    host_index: int
    host_count: int
    env: Mapping[str, str]  # for Slurm's commands


class StageFailed(VclustError):
    """An error whose message names the stage of the set-up already."""


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except (StageFailed, EtcdFull):
        raise
    except (VclustError, OSError) as error:
        raise StageFailed(f"at the stage {name}: {error}") from None


def serve(
    trust: Trust, verb: str, arguments: list[str], request: bytes, env: Mapping[str, str]
) -> None:
    count = 4 if verb == "step-create" else 1
    pattern = r"[0-9]{1,10}\.[0-9]{1,10}" + r" [0-9]{1,10}" * (count - 1)
    if len(arguments) != count or not re.fullmatch(pattern, " ".join(arguments)):
        raise UsageError(f"only the SPANK plugin runs {verb}.")
    if verb == "step-delete":
        StepHelper(trust, _RELEASE_SECONDS).delete(arguments[0], _LOCK_SECONDS)
        audit.granted(None, None)
    else:
        uid, index, hosts = map(int, arguments[1:])
        StepHelper(trust).create(StepHost(arguments[0], uid, index, hosts, env), request)


class StepHelper:
    def __init__(self, trust: Trust, etcd_seconds: float = 12) -> None:
        self._trust = trust
        self._etcd_seconds = etcd_seconds
        self._crowd = 0

    @cached_property
    def _site(self) -> SiteSettings:
        with _stage("configuration"):
            site = load_site(self._trust)
            if site.type != "slurm":
                raise Denied(f"batch.yaml has `type: {site.type}`.")
            return site

    @cached_property
    def _store(self) -> "Store":
        from .users import connect

        self._trust.check_code()
        store = connect(self._site)
        # For each request, and at most four times as long. The plugin has deadlines for the whole.
        queue = min(self._crowd * _LOGIN_SECONDS, 3 * self._etcd_seconds)
        store.connection.timeout = self._etcd_seconds + queue
        store.connection.member_timeout += queue
        return store

    def create(self, who: StepHost, text: bytes) -> None:
        with _stage("request"):
            request = convert(parse_request("step-create", text), CreateStep)
            counts = parse_counts(request.counts)
            if len(counts) % who.host_count or not 0 < sum(counts) <= MAX_RANKS:
                raise UsageError("its counts of VMs are not those of the step's hosts.")
            job_id = who.marker.partition(".")[0]
            own = (marker for marker in peek_all(MARKERS) if marker.name.startswith(f"{job_id}."))
            if sum(not marker.notes.is_over for marker in own) > MAX_STEPS:
                raise UsageError(f"the job is past the limit of {MAX_STEPS} clusters on a host.")
            known_as = f"{job_id}@{self._site.slurm_cluster}"
            job = job_of(request, known_as, user_of(who.uid), sum(counts))
        with _stage("configuration"):
            name = request.resource_set
            networks = [] if name is None else load_resources(self._trust, name).networks
        with locked_marker(who.marker, _LOCK_SECONDS, MARKERS) as marker:
            if marker.notes.uid is not None:
                raise UsageError("the step has been set up already.")
            handover = Handover([])
            step = f"{who.marker}@{self._site.slurm_cluster}.{job.cluster}"
            self._crowd = who.host_count if networks else 0
            marker.save(uid=who.uid, crowd=self._crowd)
            if request.devices:
                with _stage("devices"):
                    handover.devices = self._lend(marker, who, request.devices)
            try:
                if who.host_index == 0 or networks:
                    with _stage("etcd"):
                        self._register(marker, step, job if who.host_index == 0 else None)
                        handover.password = self._password(who, request.password)
                if networks:
                    with _stage("network"):
                        handover.networks = self._connect(marker, step, who, networks, counts)
            except EtcdFull:
                # User space has one network. A host that has joined is counted on by the others.
                if len(networks) > 1 or marker.notes.network_ids:
                    raise
                handover.is_etcd_full = True
            with _stage("handover"):
                _hand_over(who, handover)
        fault = self._try_to_finish_ended()
        audit.granted(str(who.uid), request, job=job.id, lent=handover.devices, unreleased=fault)

    def delete(self, name: str, timeout: float) -> None:
        """Undo a step, first on this host. Its marker stays until etcd has heard."""
        with locked_marker(name, timeout, MARKERS) as marker:
            self._crowd = max(self._crowd, marker.notes.crowd)
            _handover(name).unlink(missing_ok=True)
            marker.save(is_over=True)  # so that a later step finishes what this cannot
            try:
                devices.remove(marker.notes.network_ids)
                marker.save(network_ids=())
            finally:  # second, since resets can take all of this helper's time
                has_devices = marker.path in pci.take_back()
            if marker.notes.step:
                self._step(marker.notes.step).leave(marker.notes.job)
            if not has_devices:  # else the epilog tries again
                marker.remove()

    def _lend(self, marker: Marker, who: StepHost, demand: DeviceDemand) -> Lent:
        from . import gres

        self._trust.check_code()
        listed = load_resources(self._trust, demand.resource_set).devices
        given = gres.ask_slurm(who.marker.partition(".")[0], who.env)
        count = demand.vms[who.host_index % len(demand.vms)]
        pools = {kind: gres.allocated(kind, pool, given, count) for kind, pool in listed.items()}
        pci.take_back()
        marker.save(launcher=Handle.of(os.getppid()))  # the task, which becomes the node agent
        if lent := pci.lend(marker, who.uid, pools, count):
            pci.allow_locking(os.getppid(), demand.memory)
        return lent

    def _register(self, marker: Marker, step: str, job: Identity | None) -> None:
        """Note the step in etcd, and its job. First release what a restart has left there."""
        from ..keystore.steps import Arrival, steps_on

        arrivals = steps_on(self._store, gethostname())
        live = [it.notes for it in peek_all(MARKERS)]  # read second, as they are written first
        clusters = {notes.job.cluster for notes in live if notes.job}
        for other in arrivals.keys() - {notes.step for notes in live}:
            old = arrivals[other].job  # whoever wrote that, only a dead job of this host goes
            is_dead = old and old.host == gethostname() and old.cluster not in clusters
            self._step(other).leave(old if is_dead else None)
        marker.save(step=step, job=job)
        self._step(step).arrive(Arrival(job))

    def _password(self, who: StepHost, verify: bool) -> str | None:
        from .users import password_for

        if who.host_index or not who.uid or self._site.auth_type != "password":
            return None
        return password_for(self._site, self._store, who.uid, verify)

    def _connect(
        self, marker: Marker, name: str, who: StepHost, networks: list[Network], counts: list[int]
    ) -> list[HostNetwork]:
        from ..keystore.steps import Member

        turns = list(starmap(range, pairwise(accumulate(counts, initial=0))))  # round the hosts
        ranks = [[*chain(*turns[host :: who.host_count])] for host in range(who.host_count)]
        if len(ranks[who.host_index]) > MAX_TAPS:
            raise UsageError(f"a host can have {MAX_TAPS} VMs on a site's network.")
        step, towards = self._step(name), self._site.endpoints[0]
        underlays = [devices.find_underlay(network.interface, towards) for network in networks]
        own = Member(who.host_index, [(it.address, it.mtu) for it in underlays])
        ids = step.join([network.ids for network in networks], own)
        if taken := devices.existing(ids):
            raise VclustError(f"{min(taken)} exists already, though etcd has its id as free.")
        marker.save(network_ids=ids)
        members, made = step.meet(who.host_count, _MEETING_SECONDS), []
        if any((it.index, len(it.links)) != (n, len(ids)) for n, it in enumerate(members)):
            raise VclustError("the hosts' resources.yaml differ, or two hosts have one name.")
        for card, network in enumerate(networks):
            addresses, mtus = zip(*(member.links[card] for member in members), strict=True)
            if (network.mtu or 0) > (most := min(mtus)):
                raise VclustError(f"{network.name} has mtu {network.mtu}; its hosts carry {most}.")
            peers = list(zip(addresses, ranks, strict=True))
            here = peers.pop(who.host_index)[1]
            underlay = underlays[card]._replace(mtu=network.mtu or most)
            made.append(devices.make(ids[card], card, underlay, network.port, who.uid, here, peers))
        return made

    def _step(self, name: str) -> "Step":
        from ..keystore.steps import Step
        from .users import derive

        return Step(self._store, name, gethostname(), derive)

    def _try_to_finish_ended(self) -> str | None:
        """Finish earlier steps, which must not fail this one. Return what has gone wrong."""
        try:
            StepHelper(self._trust, _RELEASE_SECONDS)._finish_ended()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _finish_ended(self) -> None:
        """Release the steps that ended while etcd was away. Without one, etcd is not asked."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        for marker in peek_all(MARKERS):
            if time.monotonic() > deadline:
                return  # a new step is waiting, and the next one goes on with the rest
            if marker.notes.is_over:
                with suppress(TimeoutError):
                    self.delete(marker.name, 0)


def _handover(name: str) -> Path:
    return MARKERS / f"{name}.handover"


def _hand_over(who: StepHost, handover: Handover) -> None:
    """Write a file that only the step's owner can read. Root never reads it again."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
    with open(os.open(_handover(who.marker), flags, 0o400), "wb") as file:
        file.write(encode(handover))
        file.flush()
        os.fchown(file.fileno(), who.uid, 0)
