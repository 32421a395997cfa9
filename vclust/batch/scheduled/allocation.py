"""A cluster in any scheduler's job: its launcher's directory, its certificate and its etcd."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.cluster_dir import LAUNCHER_SOCKET, ClusterDirectory
from ...jobs.record import LAUNCHERS, Job
from ...model.hosts.placement import Endpoint, Placement
from ...model.request import Request
from ...model.states import State
from ...protocol import certificates
from ...protocol.events import Listening
from ...system import sockets
from ...system.directories import host_name
from ..allocation import Allocation
from ..etcd_access import EtcdAccess

if TYPE_CHECKING:
    from ...keystore.job_status import JobStatus

_FLUSH_SECONDS = 5


class ScheduledAllocation(Allocation):
    names_hosts = True

    def __init__(
        self, settings: Settings, request: Request, job: Job, placement: Placement
    ) -> None:
        self._request = request
        self._has_vms = any(template.is_vm for template in request.templates())
        job = replace(job, state=State.STARTING, reason="", host=placement.hosts[0])
        self.job = replace(job, local_dir=str(settings.local_dir)).noting(launcher_host=host_name())
        with ExitStack() as undo:
            cluster = ClusterDirectory.create(settings.local(LAUNCHERS), job.cluster)
            undo.callback(cluster.close)
            undo.callback(cluster.remove)
            cluster.record(self.job)
            listener = undo.enter_context(sockets.listen(cluster.path / LAUNCHER_SOCKET))
            super().__init__(settings, EtcdAccess(settings), cluster, listener, placement)
            self.directory.write_placement(placement)
            self.directory.write(self.job)
            undo.pop_all()

    def introduce(self, greetings: Sequence[Listening]) -> list[Endpoint]:
        endpoints = super().introduce(greetings)
        # The job's etcd, or its registration and the user's password, are there now.
        self._publisher.start(partial(self._register, endpoints[0]), lambda _: None)
        self._publisher.watch(self._await_cancel)
        return endpoints

    def conclude(self, job: Job) -> None:
        ending, self.job = replace(self.job, state=State.ENDING), job
        if self._settings.batch.spank_plugin:  # the helper keeps what etcd has when the step ends
            self._publisher.flush(_FLUSH_SECONDS)
        self._publisher.stop()
        if job.scheduler.is_borrowed:  # its agents are about to go, and that does not mean lost
            self.directory.write(ending)

    def _issue_certificate(self) -> None:
        """Make the cluster's certificate. Call it once the agents are starting, which is slower."""
        certificates.issue(self.directory.path, self.job.cluster)

    def _register(self, first: Endpoint, status: "JobStatus") -> None:
        from ...keystore.job_values import identity_of
        from ...keystore.registry import Registry

        if first.etcd_port:  # in the job's own etcd, the user plays root
            Registry(status.client).enrol(identity_of(self._access.as_registered(self.job)))
