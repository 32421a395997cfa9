"""A job on this machine, from its registration to its release."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ...config.settings import Settings
from ...images import leases
from ...jobs.cluster_dir import LAUNCHER_SOCKET, ClusterDirectory, job_directory_of
from ...jobs.directory import JobStore
from ...jobs.launcher_link import follow_start
from ...jobs.record import Job
from ...keystore.server.private import PrivateServer
from ...model.cores import Demand
from ...model.errors import Unreachable, VclustError, describe
from ...model.placement import Placement
from ...model.request import Request
from ...model.states import State
from ...protocol.hosts import Hosts, LauncherHost
from ...system import sockets, spawn
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.processes import CLUSTER_MARK, unmarked_environment
from .. import outputs
from ..etcd_access import EtcdAccess
from ..manager import Allocation, Handover, Observer
from .placement import demand_of, memory_limit, with_cores
from .records import clear, forget_expired
from .registrar import Admission, Application, Registrar

if TYPE_CHECKING:
    from .status_publisher import StatusPublisher


class Host(NamedTuple):
    """What all of a user's jobs on this machine share."""

    settings: Settings
    store: JobStore
    access: EtcdAccess
    authority: Registrar
    sweep: Callable[[], None]


class LocalAllocation(Allocation):
    def __init__(
        self,
        host: Host,
        cluster: ClusterDirectory,
        listener: socket.socket,
        placement: Placement,
        demand: Demand,
    ) -> None:
        self._host = host
        self._cluster = cluster
        self._demand = demand
        self._node: spawn.Child | None = None
        self._presence: StatusPublisher | None = None
        self._is_settled = True  # it has its cores, and this process is in its cgroup
        self.cluster_dir = cluster.path
        self.listener = listener
        self.placement = placement

    @classmethod
    def create(
        cls, host: Host, request: Request, placement: Placement, handover: Handover | None
    ) -> "LocalAllocation":
        """etcd, the node agent and gRPC each take a while to start, so they start together."""
        demand = demand_of(request, placement.vm_count, bool(handover and handover.is_batch))
        with ExitStack() as undo, ExitStack() as meanwhile:
            if not host.access.is_site:
                server = PrivateServer(host.settings)
                meanwhile.callback(server.release)
                server.request()
            cluster = ClusterDirectory.create(host.settings.local("clusters"))
            undo.callback(clear, host.settings, host.authority, cluster)
            listener = undo.enter_context(sockets.listen(cluster.path / LAUNCHER_SOCKET))
            self = cls(host, cluster, listener, placement, demand)
            if not handover and not host.authority.confines:
                undo.enter_context(self._start_node_agent())
            self._register(request, not handover)
            undo.pop_all()
        return self

    @classmethod
    def adopt(cls, host: Host, arguments: list[str]) -> "LocalAllocation":
        path, lock, listener, demand = Path(arguments[0]), *map(json.loads, arguments[1:])
        cluster, directory = ClusterDirectory(path, lock), job_directory_of(path)
        job = directory.read() if directory else None
        if not directory or not job:
            raise VclustError(f"the record of the job in {path} is gone.")
        try:
            cluster.record(job, directory)
            placement = directory.read_placement()
            self = cls(host, cluster, socket.socket(fileno=listener), placement, Demand(*demand))
            self.job, self.directory = job, directory
            self._is_settled = job.state is not State.PENDING and not host.authority.confines
            if self._is_settled:
                self._start_node_agent()
        except (VclustError, OSError) as error:  # nobody may be reading stderr
            with ignored(VclustError):  # a sweep releases the rest, and keeps this result
                directory.write(replace(job.as_failed(describe(error)), ended_at=time.time()))
            raise
        return self

    def begin(self, observer: Observer) -> None:
        self.time_limit = self.job.time_limit
        if self._is_settled and not self._node:
            self._start_node_agent()
        from .status_publisher import StatusPublisher

        def on_admission(admission: Admission) -> None:
            if not admission.waiting:
                self.placement = with_cores(self.placement, admission.shares)
                self.directory.write_placement(self.placement)
            observer.on_turn(admission.waiting)

        self._presence = StatusPublisher(self._host, self, self._demand, observer)
        if self._is_settled:
            observer.on_turn(False)
        else:
            self._presence.await_turn(on_admission)

    def launch(self) -> tuple[spawn.Child, Hosts]:
        hosts = LauncherHost(self.job.host, str(self.cluster_dir))
        return self._node or self._start_node_agent(), hosts

    def update(self, job: Job) -> None:
        self.job = job
        if self._presence:
            self._presence.update()
        self.directory.write(job)

    def release(self, job: Job) -> None:
        with ExitStack() as steps:  # in reverse order, and each even if the one before fails
            steps.callback(self._cluster.unlock)
            steps.callback(self._release_registration, job)
            steps.callback(self.directory.write, job)
            steps.callback(self.directory.forget_key)
            steps.callback(self._cluster.end_processes, self._host.settings.grace_period)
            self.listener.close()
            if self._presence:
                self._presence.stop()

    def detach(self, handover: Handover, patterns: list[str]) -> None:
        """Hand over to a launcher of its own. `patterns` name its stdout, and its stderr."""
        paths = outputs.paths(patterns, self.job)
        try:
            with ExitStack() as opened:
                handover.write(self.directory)
                files: list[spawn.Stream] = [opened.enter_context(outputs.create(p)) for p in paths]
                if files:
                    self.directory.write_outputs(paths)
                    self._start_launcher(files[0], files[-1], None)
                else:
                    self._start_launcher(spawn.NULL, spawn.NULL, "/")
        except Exception as error:
            self.release(replace(self.job.as_failed(str(error)), ended_at=time.time()))
            raise

    def _start_launcher(self, stdout: spawn.Stream, stderr: spawn.Stream, cwd: str | None) -> None:
        fds = [self._cluster.lock, self.listener.fileno()]
        arguments = ["local", self.cluster_dir, *fds, json.dumps(self._demand)]
        launcher = spawn.start(
            [*spawn.module("vclust.launcher"), *map(str, arguments)],
            stdout=stdout,
            stderr=stderr,
            env=unmarked_environment() | self._host.settings.absolute_paths(),
            cwd=cwd,
            fds=fds,
            session=True,
        )
        spawn.reap_later(launcher)
        self.listener.close()
        self._cluster.unlock()
        # Until the launcher has taken over, the helper takes this process for the job's life.
        if self._host.authority.confines:
            with ignored(Unreachable):
                next(follow_start(self.job), None)

    def _start_node_agent(self) -> spawn.Child:
        has_vms = any(slot.is_vm for slot in self.placement.slots)
        env = unmarked_environment() | self._host.settings.absolute_paths()
        self._node = spawn.start(
            spawn.module("vclust.node") + ["vms"] * has_vms,
            stdin=spawn.PIPE,
            stdout=spawn.PIPE,
            stderr=spawn.MERGED,
            env=env | {CLUSTER_MARK: self.cluster_dir.name},
            cwd="/",
            session=True,
        )
        return self._node

    def _register(self, request: Request, as_launcher: bool) -> None:
        store, ids = self._host.store, self._host.store.ids()
        job = Job(
            id="",
            name=request.name,
            user=user_name(),
            host=host_name(),
            definition=request.definition,
            vm_count=self.placement.vm_count,
            cluster=self.cluster_dir.name,
            local_dir=str(self._host.settings.local_dir),
            submitted_at=time.time(),
            time_limit=request.time_limit or None,
        )
        limit, highest = memory_limit(request, self.placement), int(ids[-1]) if ids else 0
        application = Application(job, self._demand, limit, highest, self._take_id)
        admission = self._host.authority.register(application, as_launcher)
        self.placement = with_cores(self.placement, admission.shares)
        self.job = replace(self.job, state=State.PENDING if admission.waiting else State.STARTING)
        self.directory.write_placement(self.placement)
        self.directory.write(self.job)
        if not as_launcher:  # it may wait its turn
            leases.claim(request.uses, self.job.cluster, self.directory.path)
        forget_expired(store, ids)

    def _take_id(self, job: Job) -> bool:
        if self._host.authority.confines:  # which gives no second id
            self._host.store.set_aside(job.id)
        directory = self._host.store.create(job.id)
        if directory:
            self.job, self.directory = job, directory
            self._cluster.record(job, directory)
        return bool(directory)

    def _release_registration(self, job: Job) -> None:
        """The directory stays until etcd has heard, so that a later command finishes this."""
        with ignored(VclustError):
            self._host.authority.release(job.cluster, job)
            self._cluster.remove()
