"""`vclust-setup step-create` and `step-delete`, which only the SPANK plugin runs.

Slurm says who the user is, in the arguments; the request on stdin is the user's. The plugin has
made the step's marker, and runs `step-delete` for as long as that is there. No cgroup is made, and
no process is moved. Hosts that have nothing to tell etcd do not load gRPC.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from socket import gethostname
from typing import TYPE_CHECKING, NamedTuple

from ..config.networks import NETWORKS_FILE, RESOURCES_FILE, Network, load_networks
from ..config.site import SiteSettings
from ..keystore.values import encode
from ..model.errors import Denied, UsageError, VclustError
from ..model.host_counts import MAX_RANKS, parse_counts
from ..system.codec import convert
from . import audit, devices
from .caller import user_of
from .markers import Marker, locked_marker, peek, peek_all
from .messages import CreateStep, Handover, HostNetwork
from .requests import job_of, parse_request
from .trust import Trust, load_site

if TYPE_CHECKING:
    from ..keystore.steps import Step
    from ..keystore.store import Store

MARKERS = Path("/run/vclust-steps")  # spank/marker.c has it too
MAX_TAPS = 1000  # a bridge has 1,023 ports
MAX_STEPS = 8  # of one job on one host
_LOCK_SECONDS = 10
_MEETING_SECONDS = 60
_RELEASE_SECONDS = 5  # for etcd: the node is held meanwhile, and a later sweep can finish


class StepHost(NamedTuple):
    """One host's place in a step, and the step's owner, as Slurm gives them."""

    marker: str  # JOB.STEP
    uid: int
    host_index: int
    host_count: int


class StageFailed(VclustError):
    """An error whose message names the stage of the set-up already."""


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except StageFailed:
        raise
    except (VclustError, OSError) as error:
        raise StageFailed(f"at the stage {name}: {error}") from None


def serve(trust: Trust, verb: str, arguments: list[str], request: bytes) -> None:
    count = 4 if verb == "step-create" else 1
    pattern = r"[0-9]{1,10}\.[0-9]{1,10}" + r" [0-9]{1,10}" * (count - 1)
    if len(arguments) != count or not re.fullmatch(pattern, " ".join(arguments)):
        raise UsageError(f"only the SPANK plugin runs {verb}.")
    if verb == "step-delete":
        StepHelper(trust, _RELEASE_SECONDS).delete(arguments[0], _LOCK_SECONDS)
        audit.granted(None, None)
    else:
        StepHelper(trust).create(StepHost(arguments[0], *map(int, arguments[1:])), request)


class StepHelper:
    def __init__(self, trust: Trust, etcd_seconds: float | None = None) -> None:
        self._trust = trust
        self._etcd_seconds = etcd_seconds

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
        store.connection.timeout = self._etcd_seconds or store.connection.timeout
        return store

    def create(self, who: StepHost, text: bytes) -> None:
        with _stage("request"):
            request = convert(parse_request("step-create", text), CreateStep)
            counts = parse_counts(request.counts)
            if len(counts) != who.host_count or not 0 < sum(counts) <= MAX_RANKS:
                raise UsageError("its counts of VMs are not those of the step's hosts.")
            job_id = who.marker.partition(".")[0]
            own = (marker for marker in peek_all(MARKERS) if marker.name.startswith(f"{job_id}."))
            if sum(not marker.notes.is_over for marker in own) > MAX_STEPS:
                raise UsageError(f"the job is past the limit of {MAX_STEPS} clusters on a host.")
            known_as = f"{job_id}@{self._site.slurm_cluster}"
            job = job_of(request, known_as, user_of(who.uid), sum(counts))
        with _stage("configuration"):
            networks = self._networks(request.resource_set)
        with locked_marker(who.marker, _LOCK_SECONDS, MARKERS) as marker:
            if marker.notes.uid is not None:
                raise UsageError("the step has been set up already.")
            handover, unreleased = Handover([]), None
            step = f"{who.marker}@{self._site.slurm_cluster}.{job.cluster}"
            marker.save(uid=who.uid)
            if who.host_index == 0 or networks:
                marker.save(step=step, job=job if who.host_index == 0 else None)
                with _stage("etcd"):
                    handover.password = self._register(marker, step, request.password)
            else:
                try:
                    StepHelper(self._trust, _RELEASE_SECONDS)._finish_ended()
                except Exception as error:  # this step can do without etcd here
                    unreleased = f"{type(error).__name__}: {error}"
            if networks:
                with _stage("network"):
                    handover.networks = self._connect(marker, step, who, networks, counts)
            with _stage("handover"):
                _hand_over(who, handover)
        audit.granted(str(who.uid), request, job=job.id, unreleased=unreleased)

    def delete(self, name: str, timeout: float) -> None:
        """Undo a step, first on this host. Its marker stays until etcd has heard."""
        with locked_marker(name, timeout, MARKERS) as marker:
            _handover(name).unlink(missing_ok=True)
            devices.remove(marker.notes.network_ids)
            marker.save(network_ids=(), is_over=True)
            if marker.notes.step:
                self._step(marker.notes.step).leave(marker.notes.job)
            marker.remove()

    def _networks(self, resource_set: str | None) -> list[Network]:
        if resource_set is None:
            return []
        for path in (NETWORKS_FILE, RESOURCES_FILE):
            self._trust.check(path)
        return load_networks(resource_set)

    def _register(self, marker: Marker, step: str, wants_password: bool) -> str | None:
        """Note the step in etcd, and its job. Return the owner's password, if that is wanted."""
        from ..keystore.steps import Arrival, steps_on
        from .users import password_for

        self._finish_ended()
        for other, arrival in steps_on(self._store, gethostname()).items():
            its_marker = peek(arrival.marker, MARKERS)  # read second, as it is written first
            if not its_marker or its_marker.notes.step != other:  # the host has restarted since
                self._step(other).leave(arrival.job)
        self._step(step).arrive(Arrival(marker.name, job := marker.notes.job))
        if job and wants_password and self._site.auth_type == "password" and marker.notes.uid:
            return password_for(self._site, self._store, job.user, verify=True)
        return None

    def _connect(
        self, marker: Marker, name: str, who: StepHost, networks: list[Network], counts: list[int]
    ) -> list[HostNetwork]:
        from ..keystore.steps import Member

        first, count = sum(counts[: who.host_index]), counts[who.host_index]
        if count > MAX_TAPS:
            raise UsageError(f"a host can have {MAX_TAPS} VMs on a site's network.")
        step, towards = self._step(name), self._site.endpoints[0]
        underlays = [devices.find_underlay(network.interface, towards) for network in networks]
        own = Member(who.host_index, (first, first + count), [*underlays])
        ids = step.join([network.ids for network in networks], own)
        if taken := devices.existing(ids):
            raise VclustError(f"{min(taken)} exists already, though etcd has its id as free.")
        marker.save(network_ids=ids)
        members, made = step.meet(who.host_count, _MEETING_SECONDS), []
        if any(len(member.links) != len(networks) for member in members):
            raise VclustError("the hosts' resources.yaml differ.")
        for card, network in enumerate(networks):
            links = [devices.Underlay(*member.links[card]) for member in members]
            most = min(link.mtu for link in links)
            if (network.mtu or 0) > most:
                raise VclustError(f"{network.name} has mtu {network.mtu}; its hosts carry {most}.")
            peers = [
                (link.address, range(*member.ranks))
                for link, member in zip(links, members, strict=True)
                if member.index != who.host_index
            ]
            underlay = underlays[card]._replace(mtu=network.mtu or most)
            taps = devices.make(ids[card], card, underlay, network.port, who.uid, count, peers)
            made.append(HostNetwork(taps, underlay.mtu))
        return made

    def _step(self, name: str) -> "Step":
        from ..keystore.steps import Step

        return Step(self._store, name, gethostname())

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
