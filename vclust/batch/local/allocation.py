"""A job on this machine, from its registration to its release."""

import socket
import threading
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...images import leases
from ...jobs.cluster_dir import LAUNCHER_SOCKET, ClusterDirectory, job_in
from ...jobs.directory import JobDirectory
from ...jobs.launcher_link import follow_start
from ...jobs.record import LAUNCHERS, Job
from ...keystore.server.private import PrivateServer
from ...model import lifecycle
from ...model.errors import Unreachable, UsageError, VclustError, cause_of
from ...model.hosts.cores import Demand
from ...model.hosts.placement import Placement
from ...model.report import describe
from ...model.request import Request
from ...model.states import State
from ...privileged.messages import Admitted, Lent
from ...protocol.hosts import Hosts, LauncherHost
from ...system import codec, sockets, spawn
from ...system.debug_log import ignored
from .. import outputs
from ..allocation import Allocation, Observer, new_job, start_launcher
from ..manager import Handover
from ..status_publisher import RETRY_SECONDS
from .head_start import start_node_agent
from .manager import LocalManager
from .placement import demand_of, memory_limit
from .registrar import Application

if TYPE_CHECKING:
    from ...keystore.job_status import JobStatus

_RACE_SECONDS = 0.5
_SWEEP_SECONDS = 30


class LocalAllocation(Allocation):
    def __init__(
        self,
        manager: LocalManager,
        cluster: ClusterDirectory,
        listener: socket.socket,
        placement: Placement,
        demand: Demand,
    ) -> None:
        super().__init__(manager.settings, manager.access, cluster, listener, placement)
        self._manager = manager
        self._registrar = manager.registrar
        self._demand = demand
        self._node: spawn.Child | None = None
        self._devices: Lent = []
        self._reserving = threading.Lock()
        self._is_settled = True  # it has its cores, and this process is in its cgroup

    @classmethod
    def create(
        cls,
        manager: LocalManager,
        request: Request,
        placement: Placement,
        handover: Handover | None,
    ) -> "LocalAllocation":
        """Register a new job. etcd, the node agent and gRPC are slow, so they start together."""
        settings = manager.settings
        demand = demand_of(request, placement.vm_count, bool(handover and handover.is_batch))
        with ExitStack() as undo, ExitStack() as meanwhile:
            if not manager.access.is_site:
                server = PrivateServer(settings)
                meanwhile.callback(server.release)
                server.request()
            name = early.cluster if (early := manager.head_start) else None
            cluster = ClusterDirectory.create(settings.local(LAUNCHERS), name)
            undo.callback(cluster.close)
            undo.callback(cluster.clear, settings.grace_period, manager.unregister)
            listener = undo.enter_context(sockets.listen(cluster.path / LAUNCHER_SOCKET))
            self = cls(manager, cluster, listener, placement, demand)
            self._node = early.take_agent() if early else None
            if not handover and not manager.registrar.confines:
                undo.enter_context(self._node_agent())
            self._register(request, not handover)
            undo.pop_all()
        return self

    @classmethod
    def adopt(cls, manager: LocalManager, arguments: list[str]) -> "LocalAllocation":
        path, lock, listener, demand = arguments
        cluster = ClusterDirectory(Path(path), int(lock))
        begun = job_in(cluster.path)
        if not (job := begun and JobDirectory.of(begun).read()):
            raise VclustError(f"the record of the job in {path} is gone.")
        directory, manager = JobDirectory.of(job), manager.manager_of(job)
        try:
            cluster.record(job)
            held = cluster, socket.socket(fileno=int(listener)), directory.read_placement()
            self = cls(manager, *held, codec.decode(demand.encode(), Demand))
            self.job = job
            self._is_settled = job.state is not State.PENDING and not manager.registrar.confines
            if self._is_settled:
                self._node_agent()
        except (VclustError, OSError) as error:  # nobody may be reading stderr
            with ignored(VclustError):  # a sweep releases the rest, and keeps this result
                directory.write(job.as_failed_by(error))
            raise
        return self

    def detach(self, handover: Handover, patterns: list[str]) -> None:
        """Hand the job over to a launcher of its own. `patterns` name its stdout and stderr."""
        paths = outputs.paths(patterns, self.job)
        fds = [self._cluster.lock, self.listener.fileno()]
        demand = codec.encode(self._demand).decode()
        arguments = [self.job.backend, str(self.cluster_dir), *map(str, fds), demand]
        try:
            with ExitStack() as opened:
                handover.write(self.directory)
                files = [
                    opened.enter_context(outputs.create(path, handover.appends)) for path in paths
                ]
                if files:
                    self.directory.outputs.write(paths)
                start_launcher(self._settings, arguments, files, fds)
        except Exception as error:
            self.release(self.job.as_failed_by(error))
            raise
        except KeyboardInterrupt:
            self._let_go()
            raise
        self._let_go()
        # Until the launcher has taken over, the helper takes this process for the job's life.
        if self._registrar.confines:
            with ignored(Unreachable):
                next(follow_start(self.job), None)

    def begin(self, observer: Observer) -> None:
        self._observer, self.time_limit = observer, self.job.time_limit
        if self._is_settled:
            self._node_agent()
        __import__("vclust.keystore.job_status")  # gRPC loads while the node agent does
        self._publisher.start(lambda _: None, self._on_unregistered)
        if self._access.is_site:
            self._publisher.watch(self._await_cancel)
        if self._is_settled:
            observer.on_turn(False)
        else:
            self._publisher.watch(self._await_turn)

    def launch(self) -> tuple[spawn.Child, Hosts]:
        return self._node_agent(), LauncherHost(self.job.host, str(self.cluster_dir), self._devices)

    def release(self, job: Job) -> None:
        with self._reserving:  # so that nothing is reserved after the release
            self._publisher.stop()
        super().release(job)

    def _let_go(self) -> None:
        self.listener.close()
        self._cluster.close()

    def _remove(self, job: Job) -> None:
        with ignored(VclustError):  # until etcd has heard, the directory stays for a later sweep
            self._registrar.release(job.cluster, job)
            super()._remove(job)

    def _node_agent(self) -> spawn.Child:
        """Start the node agent, unless it runs already."""
        if not self._node:
            has_vms = any(slot.is_vm for slot in self.placement.slots)
            self._node = start_node_agent(self._settings, self.cluster_dir.name, has_vms)
        return self._node

    def _register(self, request: Request, as_launcher: bool) -> None:
        ids = self._manager.store.ids()
        job = new_job(self._settings, request, self._manager.name, self.cluster_dir.name)
        job = replace(job, has_own_etcd=self._manager.is_fallback)
        limit, highest = memory_limit(request, self.placement), int(ids[-1]) if ids else 0
        application = Application(job, self._demand, limit, highest, self._take_id)
        if self._manager.has_resource_sets:
            from ..pci_devices import demand_for

            application = application._replace(devices=demand_for(request, self.placement))
        try:
            admission = self._registrar.register(application, as_launcher)
            self._take_cores(admission)
            self.job = replace(
                self.job, state=State.PENDING if admission.waiting else State.STARTING
            )
            self.directory.write(self.job)
            if not as_launcher:  # it may wait its turn
                leases.claim(request.uses, self.job.cluster, self.directory.path)
        except (VclustError, OSError) as error:
            # Unless it was refused, a site has a record of it, which would say that it was lost.
            if self._registrar.confines and not isinstance(error, UsageError | Unreachable):
                with ignored(VclustError):
                    self._registrar.release(job.cluster, job.as_failed_by(error))
            raise
        self._manager.store.forget_expired(ids)

    def _take_id(self, job: Job) -> bool:
        if self._registrar.confines:  # which gives no second id
            self._manager.store.set_aside(job.id)
        if directory := self._manager.store.create(job.id):
            self.job = replace(job, job_dir=str(directory.path))
            self._cluster.record(self.job)
        return bool(directory)

    def _take_cores(self, admission: Admitted) -> None:
        self._devices = admission.devices
        cores = islice(cycle(admission.shares), self.placement.vm_count)
        self.placement = self.placement.with_cores(cores)
        self.directory.write_placement(self.placement)

    def _await_turn(self, status: "JobStatus") -> None:
        stopped, has_waited = self._publisher.stopped, False
        while not stopped.is_set():
            try:
                if has_waited:
                    status.await_turn(self.job, self._demand, _SWEEP_SECONDS)
                    self._manager.sweep()
                with self._reserving:
                    if stopped.is_set():
                        return
                    admission = self._registrar.resume(self.job, self._demand)
                    if not admission.waiting:
                        self._take_cores(admission)
                    self._observer.on_turn(admission.waiting)
                if not admission.waiting:
                    return
                if has_waited:  # it lost a race, or nothing had changed
                    stopped.wait(_RACE_SECONDS)
                has_waited = True
            except (VclustError, OSError) as error:
                if not has_waited or not isinstance(error, Unreachable):
                    self._observer.on_end(lifecycle.failed(describe(error), cause_of(error)))
                    return
                stopped.wait(RETRY_SECONDS)  # an outage costs no job its place

    def _on_unregistered(self, status: "JobStatus") -> None:
        recorded = status.find(self.job.id)
        if recorded and recorded.cluster == self.job.cluster:  # `cancel --force`, while cut off
            self._observer.on_end(lifecycle.CANCELLED)
            return
        cpus = {cpu for slot in set(self.placement.slots) for cpu in slot.cores}
        with self._reserving:
            if not self._publisher.stopped.is_set():
                self._registrar.restore(status.client, self.job, self._demand, cpus)
