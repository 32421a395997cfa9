"""What a node agent does for itself where its launcher may be on another host."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.settings import Settings
from ..jobs.cluster_dir import NODE_SOCKET, ClusterDirectory, clear_dead_agents
from ..jobs.directory import Endpoint, JobDirectory
from ..model.cores import deal
from ..model.errors import VclustError
from ..model.placement import Placement
from ..system import resources
from ..system.directories import host_name
from ..system.records import read_record
from .gateway import Gateway
from .rank import Network

if TYPE_CHECKING:
    from ..network.switch import Switch

HANDOVER_VARIABLE = "VCLUST_HANDOVER"  # the plugin sets it


class RemoteSetup:
    def __init__(self, settings: Settings, order: dict[str, Any], held: AsyncExitStack) -> None:
        self._settings = settings
        self._remote = order["remote"]
        self._job_dir = Path(order["job"]["job_dir"])
        self._held = held
        self._placement = Placement.from_json(order["placement"])
        self.host = os.environ.get(self._remote["host_variable"], "")
        if self.host not in self._placement.hosts:
            raise VclustError(f"{self.host or host_name()} is not one of the cluster's hosts.")
        self._index = self._placement.hosts.index(self.host)
        self.gateway: Gateway | None = None
        self.networks: list[Network] = []  # the site's; with none, vclust's own switch serves

    def settle(self, cluster: str) -> tuple[Path, Placement]:
        """Return this host's directory, and the placement with this host's cores."""
        JobDirectory(self._job_dir).await_key()
        root = self._settings.local("nodes")
        clear_dead_agents(self._settings.local_dir)
        directory = ClusterDirectory.create(root, cluster)
        self._held.callback(directory.remove)
        self._directory = directory.path
        if self._remote["has_helper"]:
            self._take_handover()
        slots, here = list(self._placement.slots), self._placement.ranks_on(self.host)
        self._cores, self._must_share = self._deal(len(here), max(slots[r].cpus for r in here))
        for rank, cpus in zip(here, self._cores, strict=True):
            slots[rank] = slots[rank]._replace(cores=cpus)
        return directory.path, Placement(slots)

    async def open(
        self, on_client: Callable[[int], None], on_end: Callable[[], None], switch: "Switch | None"
    ) -> dict[str, Any]:
        """Return the greeting for the launcher."""
        self.gateway = Gateway(self._job_dir, on_end)
        self.gateway.serve(on_client, switch)
        etcd_port = 0
        if self._index == 0 and not self._remote["has_helper"]:
            from ..keystore.server.job_server import job_server

            server = job_server(self._settings, self._directory, self._job_dir)
            etcd_port = await asyncio.to_thread(self._held.enter_context(server))
        socket = str(self._directory / NODE_SOCKET)
        endpoint = Endpoint(self.host, host_name(), "", self.gateway.port, socket, etcd_port)
        return {"endpoint": endpoint._asdict(), "cores": self._cores, "shares": self._must_share}

    async def link(self, endpoints: list[dict[str, Any]]) -> None:
        assert self.gateway
        await self.gateway.link(self._index, [Endpoint(**fields) for fields in endpoints])

    def _deal(self, count: int, each: int) -> tuple[list[tuple[int, ...]], bool]:
        allowed = resources.allowed_cpus()
        if "cpus" in self._remote:
            granted = self._remote["cpus"][self.host]
        elif len(allowed) <= self._remote["slots"][self.host]:
            granted = allowed
        else:  # other jobs have some of these, and nothing says which
            return [allowed] * count, False
        return deal(resources.cores(allowed), granted, count, each)

    def _take_handover(self) -> None:
        path = os.environ.get(HANDOVER_VARIABLE)
        handover = read_record(Path(path)) if path else None
        if not handover:
            raise VclustError(
                "batch.yaml says that Slurm has vclust's plugin, and this host has not loaded it.",
                "It must be built for each Slurm release: ask an admin to run `vclust admin init`.",
            )
        self.networks = [Network(**network) for network in handover["networks"]]
        if handover.get("password"):
            from ..batch.etcd_access import EtcdAccess

            EtcdAccess(self._settings).keep_password(handover["password"])
