"""The half of a backend that runs in clients: it submits jobs, asks about them and cancels them.

Most is imported late, since `run` needs only to find a job in its directory.
"""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ..config.settings import Settings
from ..jobs.cluster_dir import clear_abandoned, clear_dead_agents, launcher_of, launcher_paths
from ..jobs.directory import JobDirectory
from ..jobs.reconcile import Liveness, Observation, reconcile
from ..jobs.record import Job
from ..model.errors import Unreachable, UsageError, VclustError
from ..model.findings import Finding
from ..model.hosts.placement import Placement
from ..model.report import Reporter
from ..model.request import Request
from ..model.states import State
from ..model.units import PortRange
from ..system.debug_log import ignored
from ..system.directories import host_name, user_name

if TYPE_CHECKING:
    from ..keystore.job_status import JobStatus
    from .allocation import Allocation
    from .etcd_access import EtcdAccess

_FAR_ETCD_SECONDS = 5


class Handover(NamedTuple):
    """What a submitter leaves for a launcher that outlives it."""

    write: Callable[[JobDirectory], None]  # what that launcher will read
    is_batch: bool = False  # then it has output files, and may wait its turn
    output: str | None = None
    error: str | None = None
    scripts: Sequence[str] = ()  # which no output may overwrite
    appends: bool = False  # to its output files, which are those of an earlier job


class Visit(NamedTuple):
    """What a command has printed on one host."""

    output: str
    fault: str  # why that may be of no use
    fix: str = ""  # if it is the scheduler that is in the way


class HeadStart:
    """What a backend starts for a job, so that it runs while the client loads the rest."""

    def note_checked(self) -> None:
        """The request has passed its checks. Until then, nothing may be left by a refusal."""

    def close(self) -> None:
        """End whatever the allocation has not taken."""


def with_heartbeat(job: Job, registered: Job | None) -> Job:
    """Reconcile a job with etcd's copy of it, if there is one."""
    is_silent = registered and registered.state is State.STALE
    return reconcile(job, Observation(launcher=Liveness.SILENT)) if is_silent else job


class BatchManager(ABC):
    """A user's jobs under one backend."""

    name: str
    runs_here = False  # all ranks are on the host that asks for them
    has_site_networks = False
    has_resource_sets = False  # a helper gives jobs the site's networks or its PCI devices

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @cached_property
    def access(self) -> "EtcdAccess":
        from .etcd_access import EtcdAccess

        return EtcdAccess(self.settings)

    # Starting jobs.

    def refine(self, request: Request, script: bytes) -> Request:
        """Add to a request what a batch script's comments say."""
        return request

    def is_array(self, request: Request) -> bool:
        """Whether a batch job of that request would have several tasks."""
        return False

    def check(self, request: Request) -> None:
        """Raise UsageError if the request cannot be met. Nothing is started."""
        if self.has_resource_sets:
            from . import pci_devices

            pci_devices.check(request)
        elif request.resource_set is not None:
            raise UsageError(
                "--resource-set needs a site that has vclust's Slurm plugin, or its setup helper.",
                f"The backend {self.name} has neither here, and only root can give a job networks "
                "in the kernel or PCI devices.",
            )

    def expect(self, request: Request) -> HeadStart:
        """Hear that `allocate` comes next, unless the request is refused."""
        return HeadStart()

    @abstractmethod
    def allocate(self, request: Request, reporter: Reporter) -> "Allocation":
        """Start a job whose launcher is in this process."""

    @abstractmethod
    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        """Start a job whose launcher is another process."""

    @abstractmethod
    def adopt(self, arguments: list[str]) -> "Allocation":
        """Take over, in that other process, what `submit` has passed on."""

    # Asking about jobs.

    @abstractmethod
    def find(self, job_id: str) -> Job | None: ...

    def recorded(self) -> list[Job]:
        """The user's jobs that have not ended as far as their directories say."""
        return self.jobs()

    @abstractmethod
    def jobs(self, ended: bool = False, reporter: Reporter | None = None) -> list[Job]:
        """The user's own jobs, as known without etcd. With `ended`, all that are on record."""

    def survey(self, user: str | None, ended: bool, reporter: Reporter) -> list[Job]:
        """A user's jobs on every host, or with None all users' jobs, with stale ones shown so."""
        return self.jobs(ended, reporter) if user in (None, user_name()) else []

    def present(self) -> str | None:
        """The id of the scheduler's job that this process is in."""
        return None

    def inspect(self, job: Job, reporter: Reporter) -> tuple[Job, Placement | None]:
        """The job as it is now, and its placement if that is known."""
        if not job.has_directory:
            self.check_owner(job)
            with self._status(job) as status:
                return job, status.placement(job)
        try:
            job = self.current(job)
        except Unreachable as error:
            reporter.notice(f"the job's state is unknown, so this is its last record: {error}")
        if self._has_heartbeat(job):
            with ignored(VclustError), self._status(job) as status:
                job = with_heartbeat(job, status.find(self.access.as_registered(job).id))
        return job, self._placement_of(job)

    def current(self, job: Job) -> Job:
        """Bring a job up to date with its scheduler. Raise Unreachable."""
        return job

    def directory(self, job: Job) -> JobDirectory:
        """The job's directory. Raise UsageError if it is another user's, or another host's."""
        return JobDirectory.of(job)

    @abstractmethod
    def await_start(self, job: Job, reporter: Reporter) -> Job:
        """Return the job once it takes commands, or has ended."""

    def wait(self, job: Job, timeout: float | None) -> Job:
        """Return the job once it has ended and is released. Raise TimeoutError."""
        if job.has_directory:
            return self._await_release(job, timeout)
        with self._status(job) as status:
            ended = status.await_end(self.access.as_registered(job), timeout)
        return self._from_registered(ended)

    # Ending jobs.

    def cancel(self, job: Job) -> None:
        """Ask a job to end: at its launcher's socket if that is here, and else through etcd."""
        if self._has_launcher_here(job):
            from ..jobs.launcher_link import request_cancel

            request_cancel(job)
            self._signal_launcher(job, signal.SIGCONT)  # an `alloc` may have been suspended
        else:
            self.check_owner(job)
            with self._status(job) as status:
                status.request_cancel(job)

    @abstractmethod
    def kill(self, job: Job, force: bool) -> None:
        """End a job whose launcher does not answer. With `force`, without its host's evidence."""

    def write_off(self, job: Job) -> bool:
        """For `cancel --force`: record as lost a job that cannot even be asked to end, if it is."""
        return False

    def release_ended(self, job: Job) -> None:  # noqa: B027
        """Free what a job still holds though it shows as ended. No command that reads does so."""

    def explain_delay(self, job: Job) -> str:
        """Say why a job that has been killed is not released, if the scheduler tells."""
        return ""

    # Upkeep.

    def sweep(self) -> None:
        """Clear what killed launchers and node agents have left on this host."""
        clear_abandoned(launcher_paths(self.settings), self.settings.grace_period)
        clear_dead_agents(self.settings.local_dir)

    def write_off_lost(self) -> None:
        """Record the end of each job that has ended without a word, so that it holds nothing."""
        self.jobs()

    def release_orphans(self, dry_run: bool) -> list[str]:
        """Release this host's jobs of which only keys are left. Return a key of each."""
        return []

    def addresses(self, hosts: Sequence[str]) -> dict[str, str]:
        """The addresses that the scheduler has for some of its hosts."""
        return {}

    @property
    def ports(self) -> PortRange | None:
        """The ports on which a job listens."""
        return self.settings.port_range

    def diagnose(self) -> Iterable[Finding]:
        """Check the scheduler from this host, for `doctor`."""
        return ()

    def diagnose_site(self, options: Sequence[str]) -> Iterable[Finding]:
        """Check the scheduler's settings, for a job with these options."""
        return ()

    def visit(
        self, argv: Sequence[str], hosts: str | None, options: Sequence[str]
    ) -> dict[str, Visit]:
        """Run a command on each of the scheduler's hosts, or of a list of them."""
        raise UsageError(
            f"--nodes needs Slurm, and the backend here is {self.name}.",
            "Run `vclust doctor --backend local` on each host.",
        )

    @staticmethod
    def check_owner(job: Job) -> None:
        if os.getuid() and job.user != user_name():
            raise UsageError(f"job {job.label} belongs to {job.user}.")

    @abstractmethod
    def _await_release(self, job: Job, timeout: float | None) -> Job: ...

    def _placement_of(self, job: Job) -> Placement | None:
        return self.directory(job).read_placement()

    def _has_heartbeat(self, job: Job) -> bool:
        """Whether it is worth asking etcd if the job is stale."""
        return False

    def _has_launcher_here(self, job: Job) -> bool:
        return job.has_directory and (self.runs_here or job.scheduler.launcher_host == host_name())

    def _signal_launcher(self, job: Job, number: int) -> None:
        if self._has_launcher_here(job) and (launcher := launcher_of(job.launcher_dir)):
            launcher.send_signal(number)

    def _from_registered(self, registered: Job) -> Job:
        """A job that etcd describes, as this backend names it."""
        return registered

    @contextmanager
    def _status(self, job: Job | None = None) -> Iterator["JobStatus"]:
        from ..keystore.job_status import JobStatus

        seconds = self.access.brief_seconds if self.runs_here else _FAR_ETCD_SECONDS
        with closing(self.access.connect(seconds, job)) as client:
            yield JobStatus(client)
