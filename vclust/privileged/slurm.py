"""`vclust-setup step-create` and `step-delete`, which only the SPANK plugin runs.

Slurm says who the user is, in the arguments; the request on stdin is the user's. The plugin has
made the step's marker, and runs `step-delete` for as long as that is there. No cgroup is made, and
no process is moved. Hosts that have nothing to tell etcd do not load gRPC.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import to_builtins

from ..config.batch import BatchSettings
from ..jobs.record import Job
from ..model.definition import MAX_RANKS
from ..model.errors import Denied, UsageError, VclustError
from ..model.host_lists import parse_counts
from ..system.codec import convert
from ..system.directories import host_name
from ..system.files import entries
from ..system.records import FORMAT
from .caller import user_of
from .markers import Marker, locked_marker, peek
from .requests import job_of, parse_request
from .trust import Trust, load_site

if TYPE_CHECKING:
    from ..config.networks import Network
    from ..keystore.client import Client
    from ..keystore.steps import Step

MARKERS = Path("/run/vclust-steps")  # spank/marker.c has it too
MAX_TAPS = 1000  # a bridge has 1,023 ports
MAX_STEPS = 8  # of one job on one host
_LOCK_SECONDS = 10
_MEETING_SECONDS = 60
_RELEASE_SECONDS = 5  # for etcd: the node is held meanwhile, and a later sweep can finish

Message = dict[str, Any]


class Identity(NamedTuple):
    marker: str  # JOB.STEP
    uid: int
    host_index: int
    host_count: int


class StageFailed(VclustError):
    pass


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except StageFailed:
        raise
    except (VclustError, OSError) as error:
        raise StageFailed(f"at the stage {name}: {error}") from None


def serve(trust: Trust, verb: str, arguments: list[str], request: bytes) -> Message:
    count = 4 if verb == "step-create" else 1
    pattern = r"[0-9]{1,10}\.[0-9]{1,10}" + r" [0-9]{1,10}" * (count - 1)
    if len(arguments) != count or not re.fullmatch(pattern, " ".join(arguments)):
        raise UsageError(f"only the SPANK plugin runs {verb}.")
    if verb == "step-delete":
        StepHelper(trust, _RELEASE_SECONDS).delete(arguments[0], _LOCK_SECONDS)
        return {}
    return StepHelper(trust).create(Identity(arguments[0], *map(int, arguments[1:])), request)


class StepHelper:
    def __init__(self, trust: Trust, etcd_seconds: float | None = None) -> None:
        self._trust = trust
        self._etcd_seconds = etcd_seconds

    @cached_property
    def _site(self) -> BatchSettings:
        with _stage("configuration"):
            site = load_site(self._trust)
            if site.type != "slurm":
                raise Denied(f"batch.yaml has `type: {site.type}`.")
            return site

    @cached_property
    def _client(self) -> "Client":
        from .users import connect

        self._trust.check_code()
        client = connect(self._site)
        client.connection.timeout = self._etcd_seconds or client.connection.timeout
        return client

    def create(self, who: Identity, text: bytes) -> Message:
        with _stage("request"):
            request = parse_request("step-create", text)
            counts = parse_counts(request["counts"])
            if len(counts) != who.host_count or not 0 < sum(counts) <= MAX_RANKS:
                raise UsageError("its counts of VMs are not those of the step's hosts.")
            job_id = who.marker.partition(".")[0]
            own = (peek(name, MARKERS) for name in _markers() if name.startswith(f"{job_id}."))
            if sum(not (marker and marker.get("is_over")) for marker in own) > MAX_STEPS:
                raise UsageError(f"the job is past the limit of {MAX_STEPS} clusters on a host.")
            known_as = f"{job_id}@{self._site.slurm_cluster}"
            job = job_of(request, known_as, user_of(who.uid), sum(counts))
        with _stage("configuration"):
            networks = self._networks(request["resource_set"])
        with locked_marker(who.marker, _LOCK_SECONDS, MARKERS) as marker:
            if marker.uid is not None:
                raise UsageError("the step has been set up already.")
            handover: Message = {"format": FORMAT, "networks": []}
            marker.save(uid=who.uid)
            if who.host_index == 0 or networks:
                name = f"{who.marker}@{self._site.slurm_cluster}.{job.cluster}"
                marker.save(step=name, **({"job": to_builtins(job)} if who.host_index == 0 else {}))
                with _stage("etcd"):
                    handover |= self._register(marker, name, request["password"])
            else:
                try:
                    StepHelper(self._trust, _RELEASE_SECONDS)._finish_ended()
                except Exception as error:  # this step can do without etcd here
                    request["unreleased"] = f"{type(error).__name__}: {error}"
            if networks:
                with _stage("network"):
                    handover["networks"] = self._connect(marker, who, networks, counts)
            with _stage("handover"):
                _hand_over(who, handover)
        return request | {"job": job.id}

    def delete(self, name: str, timeout: float) -> None:
        """What is on this host goes first. The marker stays until etcd has heard."""
        from . import devices

        with locked_marker(name, timeout, MARKERS) as marker:
            _handover(name).unlink(missing_ok=True)
            devices.remove(marker.get("network_ids") or [])
            marker.save(network_ids=[], is_over=True)
            if step := marker.get("step"):
                self._release(step, marker.job)
            marker.remove()

    def _networks(self, resource_set: str | None) -> list["Network"]:
        if resource_set is None:
            return []
        from ..config.networks import NETWORKS_FILE, RESOURCES_FILE, load_networks

        for path in (NETWORKS_FILE, RESOURCES_FILE):
            self._trust.check(path)
        return load_networks(resource_set)

    def _step(self, name: str) -> "Step":
        from ..keystore.steps import Step

        return Step(self._client, name, host_name())

    def _register(self, marker: Marker, name: str, wants_password: bool) -> Message:
        from ..keystore.registry import Registry
        from .users import password_for

        self._sweep()
        job = marker.job
        self._step(name).arrive({"marker": marker.name, "job": job and to_builtins(job)})
        if not job:
            return {}
        registry = Registry(self._client)
        registry.enrol(job)
        registry.tidy()
        if wants_password and self._site.auth_type == "password" and marker.uid:
            return {"password": password_for(self._site, self._client, job.user, verify=True)}
        return {}

    def _connect(
        self, marker: Marker, who: Identity, networks: list["Network"], counts: list[int]
    ) -> list[Message]:
        from . import devices

        first, count = sum(counts[: who.host_index]), counts[who.host_index]
        if count > MAX_TAPS:
            raise UsageError(f"a host can have {MAX_TAPS} VMs on a site's network.")
        step, towards = self._step(marker.get("step")), self._site.endpoints[0]
        underlays = [devices.find_underlay(network.interface, towards) for network in networks]
        own = {"index": who.host_index, "ranks": [first, first + count], "links": underlays}
        ids = step.join([network.ids for network in networks], own)
        if taken := devices.existing(ids):
            raise VclustError(f"{min(taken)} exists already, though etcd has its id as free.")
        marker.save(network_ids=ids)
        members, made = step.meet(who.host_count, _MEETING_SECONDS), []
        if any(len(member["links"]) != len(networks) for member in members):
            raise VclustError("the hosts' resources.yaml differ.")
        for card, network in enumerate(networks):
            links = [devices.Underlay(*member["links"][card]) for member in members]
            most = min(link.mtu for link in links)
            if (network.mtu or 0) > most:
                raise VclustError(f"{network.name} has mtu {network.mtu}; its hosts carry {most}.")
            peers = [
                devices.Peer(link.address, range(*member["ranks"]))
                for link, member in zip(links, members, strict=True)
                if member["index"] != who.host_index
            ]
            underlay = underlays[card]._replace(mtu=network.mtu or most)
            taps = devices.make(ids[card], card, underlay, network.port, who.uid, count, peers)
            made.append({"taps": taps, "mtu": underlay.mtu})
        return made

    def _release(self, step: str, job: Job | None) -> None:
        from ..keystore.registry import CLUSTER_KEYS_SECONDS, Registry

        if job:
            Registry(self._client).release(job, CLUSTER_KEYS_SECONDS)
        self._step(step).leave()

    def _finish_ended(self) -> None:
        """Release the steps that ended while etcd was away. Without one, etcd is not asked."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        for name in _markers():
            if time.monotonic() > deadline:
                return  # a new step is waiting, and the next one goes on with the rest
            if (marker := peek(name, MARKERS)) and marker.get("is_over"):
                with suppress(TimeoutError):
                    self.delete(name, 0)

    def _sweep(self) -> None:
        """Also those that ended with a restart of this host, of which only etcd knows."""
        from ..keystore.steps import steps_on

        self._finish_ended()
        for step, notes in steps_on(self._client, host_name()).items():
            marker = peek(notes["marker"], MARKERS)  # read second, as it is written first
            if not marker or marker.get("step") != step:
                self._release(step, notes["job"] and convert(notes["job"], Job))


def _markers() -> list[str]:
    return [path.name for path in entries(MARKERS) if path.suffix != ".handover"]


def _handover(name: str) -> Path:
    return MARKERS / f"{name}.handover"


def _hand_over(who: Identity, content: Message) -> None:
    """In a file that only the user can read. Root never reads it again."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
    with open(os.open(_handover(who.marker), flags, 0o400), "w") as file:
        json.dump(content, file)
        file.flush()
        os.fchown(file.fileno(), who.uid, 0)
