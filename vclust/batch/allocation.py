"""The half of a backend that runs in the launcher: a job's hosts, its agents and its release."""

import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from ..config.settings import Settings
from ..jobs.cluster_dir import ClusterDirectory
from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model import lifecycle
from ..model.hosts.placement import Endpoint, Placement
from ..model.lifecycle import Ending
from ..model.request import Request
from ..model.states import State
from ..model.units import PortRange
from ..protocol.events import Listening
from ..protocol.hosts import Hosts
from ..system import spawn
from ..system.directories import host_name, user_name
from ..system.processes import unmarked_environment
from .etcd_access import EtcdAccess
from .status_publisher import StatusPublisher

if TYPE_CHECKING:
    from ..keystore.client import Client
    from ..keystore.job_status import JobStatus


def new_job(settings: Settings, request: Request, backend: str, cluster: str) -> Job:
    """The record of a job that has no id and no directory yet."""
    return Job(
        id="",
        name=request.name,
        user=user_name(),
        host=host_name(),
        definition=request.definition,
        vm_count=len(request.templates()),
        cluster=cluster,
        local_dir=str(settings.local_dir),
        submitted_at=time.time(),
        time_limit=request.time_limit or None,
        state=State.PENDING,
        backend=backend,
        is_build=bool(request.built_disk),
    )


def start_launcher(
    settings: Settings,
    arguments: Sequence[str],
    outputs: Sequence[spawn.Stream] = (),
    fds: Sequence[int] = (),
) -> None:
    """Start a launcher on this host. One with `outputs`, its stdout and stderr, works from here."""
    launcher = spawn.start(
        [*spawn.module("vclust.launcher"), *arguments],
        stdout=outputs[0] if outputs else spawn.NULL,
        stderr=outputs[-1] if outputs else spawn.NULL,
        env=unmarked_environment() | settings.absolute_paths(),
        cwd=None if outputs else "/",
        fds=fds,
        session=True,
    )
    spawn.reap_later(launcher)


class Observer(Protocol):
    """The launcher, as its allocation sees it. Any thread may call it."""

    def on_turn(self, waiting: bool) -> None:
        """Hear whether the job waits for its resources. The last call says that it has them."""

    def on_notice(self, text: str) -> None: ...

    def on_end(self, ending: Ending) -> None: ...

    def on_limit(self, at: float) -> None:
        """Hear when, by `time.monotonic`, the scheduler will end the job."""

    def on_eviction(self, occasion: str) -> None:
        """Hear that a job with `--ckpt` is about to lose its hosts, as in "on preemption"."""

    def on_signal(self, number: int) -> None:
        """Pass a signal on to the job's commands on the launcher's host."""

    def warn_ranks(self, number: int) -> None:
        """Send a signal to the commands and tasks in the ranks."""


class Allocation(ABC):
    """A job's resources, held by the process that runs its launcher."""

    job: Job
    time_limit: int | None  # seconds, if it is for the launcher to enforce
    description: Mapping[str, str] = {}  # the scheduler's variables, for a script in a rank
    ports: PortRange | None = None  # on which its processes may listen
    names_hosts = False  # its hosts are not the user's own, so messages say which is meant
    array_index = ""  # if it is a task of an array
    restarts = 0  # how often it has started before, also under other ids
    _observer: Observer

    def __init__(
        self,
        settings: Settings,
        access: EtcdAccess,
        cluster: ClusterDirectory,
        listener: socket.socket,
        placement: Placement,
    ) -> None:
        """`listener` is where clients on this host reach the launcher."""
        self._settings = settings
        self._access = access
        self._cluster = cluster
        self._publisher = StatusPublisher(
            self._connect, lambda: (access.as_registered(self.job), self.placement)
        )
        self.ports = self.ports or settings.port_range
        self.cluster_dir = cluster.path
        self.listener = listener
        self.placement = placement

    @property
    def directory(self) -> JobDirectory:
        return JobDirectory.of(self.job)

    @property
    def notice_seconds(self) -> float:
        """The time that the job's commands still have, if the scheduler has sent them TERM."""
        return 0

    def begin(self, observer: Observer) -> None:
        """Start to keep the job alive, and to wait for its resources."""
        self._observer = observer
        observer.on_turn(False)

    @abstractmethod
    def launch(self) -> tuple[spawn.Child, Hosts]:
        """Start a node agent on each host.

        Return one process whose stdin and stdout are theirs, and what they need of their hosts.
        """

    def introduce(self, greetings: Sequence[Listening]) -> list[Endpoint]:
        """Publish where the node agents are, and their cores. The greetings are in host order."""
        addresses = self._host_addresses()
        found = (greeting.endpoint for greeting in greetings)
        endpoints = [replace(it, address=addresses.get(it.host, it.hostname)) for it in found]
        placement = self.placement.with_cores(cpus for it in greetings for cpus in it.cores)
        if placement.slots != self.placement.slots:
            self.placement = placement
            self.directory.write_placement(placement)
        self.directory.endpoints.write(endpoints, durable=False)
        return endpoints

    def on_output(self, line: str) -> None:  # noqa: B027
        """Hear a line of the launched process that is not from a node agent."""

    def environment(self) -> dict[str, str]:
        """The environment of the job's commands on this host."""
        return unmarked_environment()

    def on_signal(self, number: int, observer: Observer) -> None:
        """Hear a signal to a launcher that is a process of its own."""
        if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            observer.on_end(lifecycle.signalled(number))
        else:
            observer.on_signal(number)

    def outlives_term(self) -> bool:
        """Whether a TERM that node agents have got was only a warning. If not, the job ends."""
        return False

    def is_evicted(self, observer: Observer) -> bool:
        """Ask whether the scheduler is taking the hosts of a job with `--ckpt`, and say so."""
        return False

    def is_preparing_hosts(self, waited: float) -> bool:
        """Whether the scheduler accounts for node agents that have not started in that time."""
        return False

    def wake(self) -> None:  # noqa: B027
        """Continue node agents that may be stopped, if only they can clear their hosts."""

    def abandon(self, child: spawn.Child) -> None:
        """End node agents that have not come as far as reading their order."""
        child.kill()

    def update(self, job: Job) -> None:
        """Publish a change of state."""
        self.job = job
        self._publisher.update()
        self.directory.write(job)

    def revise(self, job: Job, ending: Ending) -> Job:
        """Add to the launcher's result what the scheduler has said of its cause."""
        return job

    def conclude(self, job: Job) -> None:  # noqa: B027
        """Hear the job's result, just before the node agents are stopped."""

    def release(self, job: Job) -> None:
        """End what is left of the cluster, and publish the result."""
        with ExitStack() as steps:  # in reverse order, and each even if the one before fails
            steps.callback(self._cluster.close)
            steps.callback(self._remove, job)
            steps.callback(self.directory.write, job)
            steps.callback(self.directory.forget_key)
            steps.callback(self._cluster.end_processes, self._settings.grace_period)
            self.listener.close()
            self._publisher.stop()

    def release_to_restart(self, job: Job) -> None:
        """Release a job whose work is unfinished, and have it start again if that can be done."""
        self.release(job)

    def open_store(self) -> "Client":
        """Connect to the etcd that holds the job's keys. The caller closes the client."""
        return self._access.connect(job=self.job)

    def exit_status(self, job: Job) -> int:
        """The status with which a launcher that is a scheduler's job exits."""
        return job.exit_status or 0

    def _host_addresses(self) -> dict[str, str]:
        """The hosts' addresses. One that has none here is reached by its own hostname."""
        return {}

    def _remove(self, job: Job) -> None:
        """Take the last step of the release."""
        self._cluster.remove()

    def _connect(self) -> "JobStatus":
        from ..keystore.job_status import JobStatus

        return JobStatus(self.open_store())

    def _await_cancel(self, status: "JobStatus") -> None:
        status.await_cancel(self.job)
        self._observer.on_end(lifecycle.CANCELLED)
