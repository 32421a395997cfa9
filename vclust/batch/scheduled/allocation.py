"""A cluster in any scheduler's job: its directories, its certificate and its place in etcd."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.cluster_dir import LAUNCHER_SOCKET, ClusterDirectory, cluster_path
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.placement import Endpoint, Placement
from ...model.request import Request
from ...model.states import State
from ...protocol.events import Listening
from ...system import certificates, sockets
from ...system.directories import host_name
from ..manager import Allocation, Observer
from .keystore import StatusPublisher
from .store import origin_of

_FLUSH_SECONDS = 5


class ScheduledAllocation(Allocation):
    _observer: Observer

    def __init__(
        self, settings: Settings, request: Request, job: Job, placement: Placement
    ) -> None:
        self._settings = settings
        self._request = request
        self._presence: StatusPublisher | None = None
        self._released = threading.Event()
        self._has_vms = any(template.is_vm for template in request.templates())
        self.placement = placement
        self.directory = JobDirectory(Path(job.job_dir))
        self.job = replace(
            job,
            state=State.STARTING,
            reason="",
            host=placement.hosts[0],
            local_dir=str(settings.local_dir),
            scheduler={**job.scheduler, "launcher_host": host_name()},
        )
        with ExitStack() as undo:
            self._cluster = ClusterDirectory.create(settings.local("launchers"), job.cluster)
            undo.callback(self._cluster.unlock)
            undo.callback(self._cluster.remove)
            self.cluster_dir = cluster_path(self.job)
            self._cluster.record(self.job, self.directory)
            self.listener = undo.enter_context(sockets.listen(self.cluster_dir / LAUNCHER_SOCKET))
            self.directory.write_placement(self.placement)
            self.directory.write(self.job)
            undo.pop_all()

    def introduce(self, greetings: Sequence[Listening]) -> list[Endpoint]:
        addresses = self._host_addresses()
        found = (greeting.endpoint for greeting in greetings)
        endpoints = [replace(it, address=addresses.get(it.host, it.hostname)) for it in found]
        cores = (cpus for greeting in greetings for cpus in greeting.cores)
        slots = zip(self.placement.slots, cores, strict=True)
        self.placement = Placement(slot._replace(cores=cpus) for slot, cpus in slots)
        self.directory.write_placement(self.placement)
        self.directory.write_endpoints(endpoints)
        if self._presence:
            self._presence.update(self.job, self.placement)
            self._presence.connect()
        return endpoints

    def update(self, job: Job) -> None:
        self.job = job
        if self._presence:
            self._presence.update(job, self.placement)
        self.directory.write(job)

    def conclude(self, job: Job) -> None:
        """The helper keeps what etcd has when the step ends."""
        if self._presence and self._settings.batch.spank_plugin:
            self._presence.update(job, self.placement)
            self._presence.flush(_FLUSH_SECONDS)
        if self._presence:
            self._presence.stop()
        if origin_of(job).is_borrowed:  # its agents are about to go, and that does not mean lost
            self.directory.write(replace(self.job, state=State.ENDING))

    def release(self, job: Job) -> None:
        with ExitStack() as steps:  # in reverse order, and each even if the one before fails
            steps.callback(self._cluster.unlock)
            steps.callback(self._cluster.remove)
            steps.callback(self.directory.write, job)
            steps.callback(self.directory.forget_key)
            steps.callback(self._cluster.end_processes, self._settings.grace_period)
            self.listener.close()
            self._released.set()
            if self._presence:
                self._presence.stop()

    def _admit_agents(self) -> None:
        """Call it once they are starting, which takes longer."""
        certificates.issue(self.directory.path, self.job.cluster)
        self._presence = StatusPublisher(
            self._settings, self.job, self.placement, self._observer.on_end
        )

    @abstractmethod
    def _host_addresses(self) -> dict[str, str]:
        """A host that has none here is reached by its own hostname."""
