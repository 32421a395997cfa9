"""What every backend provides."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model.errors import UsageError
from ..model.findings import Finding
from ..model.lifecycle import Ending
from ..model.placement import Endpoint, Placement
from ..model.report import Reporter
from ..model.request import Request
from ..system.directories import user_name
from ..system.spawn import Child

if TYPE_CHECKING:
    from ..keystore.client import Client
    from ..protocol.events import Listening
    from ..protocol.hosts import Hosts


class Handover(NamedTuple):
    """For a launcher that outlives the process that starts it."""

    write: Callable[[JobDirectory], None]  # what that launcher will read
    is_batch: bool = False  # then it has output files, and may wait its turn
    output: str | None = None
    error: str | None = None
    scripts: Sequence[str] = ()  # which no output may overwrite


class Visit(NamedTuple):
    """What a command has printed on one host."""

    output: str
    fault: str  # why that may be of no use
    fix: str = ""  # if it is the scheduler that is in the way


class Observer(Protocol):
    """The launcher, as its allocation sees it. Any thread may call it."""

    def on_turn(self, waiting: bool) -> None:
        """The last call says that the job has its resources."""

    def on_notice(self, text: str) -> None: ...

    def on_end(self, ending: Ending) -> None: ...


class Allocation(ABC):
    """A job's resources, held by the process that runs its launcher.

    The methods that do nothing here are for backends with a scheduler.
    """

    job: Job
    placement: Placement
    directory: JobDirectory
    cluster_dir: Path
    listener: socket.socket  # where clients on this host reach the launcher
    time_limit: int | None  # seconds, if it is for the launcher to enforce
    variables: Mapping[str, str] = {}  # for the job's commands

    @abstractmethod
    def begin(self, observer: Observer) -> None:
        """Start to keep the job alive, and to wait for its resources."""

    @abstractmethod
    def launch(self) -> tuple[Child, "Hosts"]:
        """Start a node agent on each host.

        Return one process whose stdin and stdout are theirs, and what they need of their hosts.
        """

    def introduce(self, greetings: Sequence["Listening"]) -> list[Endpoint]:
        """Publish where the node agents are, and their cores. The greetings are in host order."""
        return [greeting.endpoint for greeting in greetings]

    def on_output(self, line: str) -> None:  # noqa: B027
        """A line of the launched process that is not from a node agent."""

    def on_warning(self) -> None:  # noqa: B027
        """The scheduler has signalled that the time limit is near."""

    def wake(self) -> None:  # noqa: B027
        """Continue node agents that may be stopped, if only they can clear their hosts."""

    def abandon(self, child: Child) -> None:
        """End node agents that have not come as far as reading their order."""
        child.kill()

    @abstractmethod
    def update(self, job: Job) -> None:
        """Publish a change of state."""

    def conclude(self, job: Job) -> None:  # noqa: B027
        """This is the result, and the node agents are about to be stopped."""

    def revise(self, job: Job) -> Job:
        """The result, with what the scheduler has said of its cause."""
        return job

    @abstractmethod
    def release(self, job: Job) -> None:
        """End what is left of the cluster, and publish the result."""

    def exit_status(self, job: Job) -> int:
        """For a launcher that is a scheduler's job."""
        return job.exit_status or 0


class BatchManager(ABC):
    name: str
    runs_here: bool  # all ranks are on the host that asks for them
    has_site_networks = False

    def refine(self, request: Request, script: bytes) -> Request:
        """The request, with what a batch script's comments add to it."""
        return request

    def check(self, request: Request) -> None:
        """Raise UsageError if the request cannot be met. Nothing is started."""
        if request.resource_set is not None and not self.has_site_networks:
            raise UsageError("--resource-set needs a site that has vclust's Slurm plugin.")

    @abstractmethod
    def allocate(self, request: Request, reporter: Reporter) -> Allocation:
        """For a launcher in this process."""

    @abstractmethod
    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        """For a launcher in another."""

    @abstractmethod
    def adopt(self, arguments: list[str]) -> Allocation:
        """In that other process: take over what `submit` passed on."""

    @abstractmethod
    def sweep(self) -> None:
        """Clear what crashed launchers left on this host."""

    def release_orphans(self, dry_run: bool) -> list[str]:
        """Release this host's jobs of which only keys are left. Return a key of each."""
        return []

    def diagnose(self) -> Iterable[Finding]:
        """What `doctor` says of the scheduler, as this host sees it."""
        return ()

    def visit(
        self, argv: Sequence[str], hosts: str | None, options: Sequence[str]
    ) -> dict[str, Visit]:
        """Run a command on each of the scheduler's hosts, or of a list of them."""
        raise UsageError(
            f"--nodes needs Slurm, and the backend here is {self.name}.",
            "Run `vclust doctor --backend local` on each host.",
        )

    def recorded(self) -> list[Job]:
        """The user's jobs that have not ended as far as their directories say."""
        return self.jobs()

    def present(self) -> str | None:
        """The id of the scheduler's job that this process is in."""
        return None

    @abstractmethod
    def find(self, job_id: str) -> Job | None: ...

    @abstractmethod
    def jobs(self, ended: bool = False) -> list[Job]:
        """The user's own jobs, as known without etcd. With `ended`, all that are on record."""

    @abstractmethod
    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        """A user's jobs on every host, or with None all users' jobs, with stale ones shown so."""

    @abstractmethod
    def inspect(self, job: Job, reporter: Reporter) -> tuple[Job, Placement | None]:
        """The job, shown as stale if it is, and its placement if that is known."""

    @abstractmethod
    def directory(self, job: Job) -> JobDirectory:
        """Raise UsageError if the job is another user's, or another host's."""

    @abstractmethod
    def open_store(self, job: Job, timeout: float = 20) -> "Client":
        """Connect to the etcd that holds a running job's keys. The caller closes it."""

    @abstractmethod
    def await_start(self, job: Job, reporter: Reporter) -> Job:
        """Return it once it takes commands, or has ended."""

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """Ask it to end."""

    @abstractmethod
    def kill(self, job: Job, force: bool) -> None:
        """End a job whose launcher does not answer. With `force`, without its host's evidence."""

    def explain_delay(self, job: Job) -> str:
        """Why a job that has been killed is not released, if the scheduler tells."""
        return ""

    @abstractmethod
    def wait(self, job: Job, timeout: float | None) -> Job:
        """Return it once it has ended and is released. Raise TimeoutError."""

    @staticmethod
    def check_owner(job: Job) -> None:
        if os.getuid() and job.user != user_name():
            raise UsageError(f"job {job.label} belongs to {job.user}.")
