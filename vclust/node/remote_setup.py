"""What a node agent does for itself where its launcher may be on another host."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..config.settings import Settings
from ..jobs.cluster_dir import NODE_SOCKET, ClusterDirectory, clear_dead_agents
from ..jobs.directory import JobDirectory
from ..model.errors import Cause, VclustError
from ..model.hosts.placement import Endpoint, Placement
from ..network.interfaces import address_on
from ..privileged.messages import Handover, HostNetwork, Lent
from ..protocol import tls
from ..protocol.envelope import Notice
from ..protocol.events import Listening, tell
from ..protocol.hosts import ScheduledHosts
from ..protocol.peer import Stream
from ..system.directories import host_name
from ..system.loop import in_background
from ..system.machine import resources, topology
from ..system.records import read_record
from .clients import ClientServer
from .control import ControlServer
from .cpus_and_gpus import deal
from .messages import Order

if TYPE_CHECKING:
    from ..network.forwarder import Forwarder

HANDOVER_VARIABLE = "VCLUST_HANDOVER"  # the plugin sets it
_FALLBACK = (
    "the site's etcd is full, so this job has an etcd of its own and the network in user space, "
    "and other users do not see it"
)


class RemoteSetup:
    def __init__(
        self, settings: Settings, order: Order, hosts: ScheduledHosts, held: AsyncExitStack
    ) -> None:
        slowest = max(settings.boot_timeout, order.plan.boot_timeout)
        self._settings = replace(settings, boot_timeout=slowest)  # for etcd's start
        self._hosts = hosts
        self._job_dir = Path(order.job.job_dir)
        self._held = held
        self._has_faults = bool(order.plan.faults)
        self._placement = Placement.from_runs(order.placement)
        self.host = os.environ.get(self._hosts.host_variable, "")
        if self.host not in self._placement.hosts:
            raise VclustError(f"{self.host or host_name()} is not one of the cluster's hosts.")
        self._index = self._placement.hosts.index(self.host)
        self._has_own_etcd = not hosts.has_helper
        self.has_own_cores = False
        self._relays: set[asyncio.Task[None]] = set()
        self.networks: list[HostNetwork] = []  # the site's; with none, vclust's own switch serves
        self.devices: Lent = []

    def settle(self, cluster: str) -> tuple[Path, Placement]:
        """Return this host's directory, and the placement with this host's cores."""
        JobDirectory(self._job_dir).await_key()
        root = self._settings.local("nodes")
        clear_dead_agents(self._settings.local_dir)
        directory = ClusterDirectory.create(root, cluster)
        self._held.callback(directory.remove)
        self._directory = directory.path
        if self._hosts.has_helper:
            self._take_handover()
        slots, here = list(self._placement.slots), self._placement.ranks_on(self.host)
        self._cores, self._must_share = self._deal([slots[rank].cpus for rank in here])
        for rank, cpus in zip(here, self._cores, strict=True):
            slots[rank] = slots[rank]._replace(cores=cpus)
        return directory.path, Placement(slots, self._placement.hosts)

    async def open(
        self, clients: ClientServer, control: ControlServer, network: "Forwarder | None"
    ) -> Listening:
        """Open this host's ports, and return the greeting for the launcher."""
        ports, interface = self._hosts.ports, self._settings.interface
        listener, context = tls.listen(ports), tls.context(self._job_dir, server=True)
        in_background(tls.accept_all(listener, context, partial(self._serve, clients, control)))
        trunk_port, trunk_address, etcd_port = 0, "", 0
        if network and network.has_switch:
            trunk_port = network.listen(self._job_dir, ports)
            if interface and self._placement.host_count > 1:
                trunk_address = address_on(interface)
        if self._index == 0 and self._has_own_etcd:
            from ..keystore.server.job_server import job_server
            from .job_etcd import running

            start = partial(job_server, self._settings, self._directory, self._job_dir)
            etcd_port = await self._held.enter_async_context(running(start, ports))
        port, path = listener.getsockname()[1], str(self._directory / NODE_SOCKET)
        endpoint = Endpoint(
            self.host, host_name(), "", port, path, etcd_port, trunk_port, trunk_address
        )
        return Listening(endpoint, tuple(self._cores), self._must_share, len(self.networks))

    async def flush(self, seconds: float) -> None:
        """Give clients on other hosts that long to take what is on its way."""
        if self._relays:
            await asyncio.wait(self._relays, timeout=seconds)

    async def _serve(
        self, clients: ClientServer, control: ControlServer, stream: Stream, purpose: bytes
    ) -> None:
        if purpose == tls.Purpose.CALLS:
            await control.serve(stream)
        elif purpose == tls.Purpose.STREAMS:
            ours, theirs = socket.socketpair()
            self._relays.add(relay := asyncio.create_task(tls.relay(stream, ours)))
            relay.add_done_callback(self._relays.discard)
            await clients.serve(theirs)

    def _deal(self, sizes: list[int]) -> tuple[list[tuple[int, ...]], bool]:
        allowed = resources.allowed_cpus()
        if self.host in self._hosts.cpus:
            granted = self._hosts.cpus[self.host]
        elif len(allowed) <= self._hosts.slots[self.host]:
            granted = allowed
        else:  # other jobs have some of these, and nothing says which
            return [allowed] * len(sizes), False
        shares, must_share = deal(topology.cores(allowed), granted, sizes)
        self.has_own_cores = not must_share and not self._hosts.may_share_cpus
        return shares, must_share

    def _take_handover(self) -> None:
        path = os.environ.get(HANDOVER_VARIABLE)
        handover = read_record(Path(path), Handover) if path else None
        if not handover:
            raise VclustError(
                "batch.yaml says that Slurm has vclust's plugin, and this host has not loaded it.",
                "It must be built for each Slurm release: ask an admin to run `vclust admin init`.",
                Cause.HELPER,
            )
        self.networks, self._has_own_etcd = handover.networks, handover.is_etcd_full
        self.devices = handover.devices
        if self.networks and self._has_faults:
            from .network import needs_own_switch

            raise needs_own_switch("the checkpoint's network faults")
        if handover.is_etcd_full and self._index == 0:
            tell(Notice(_FALLBACK))
        if handover.password:
            from ..batch.etcd_access import EtcdAccess

            EtcdAccess(self._settings).keep_password(handover.password)
