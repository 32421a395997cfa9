"""A cluster in a Slurm job, from the grant to its release."""

import signal
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.lifecycle import EndCause, Ending
from ...model.placement import Placement
from ...model.request import Request
from ...model.states import State
from ...protocol.hosts import Hosts, ScheduledHosts
from ...system import spawn
from ...system.debug_log import ignored
from ..allocation import Observer
from ..scheduled.allocation import ScheduledAllocation
from ..scheduled.placement import counts_in, first_hosts, place
from ..scheduled.submission import Cancelled
from . import commands, environment, step
from .commands import Holding, Slurm, step_name
from .salloc import Salloc
from .states import ENDINGS

_LIMIT_MARGIN = 5  # beyond the grace period
_IMPOSED = (State.CANCELLED, State.TIMEOUT)
# What srun says of an agent, or of its set-up, that Slurm has signalled.
_MUTE = (EndCause.AGENT_TERMINATED, EndCause.AGENT_EXITED)


def fit(request: Request, job: Job, env: environment.Variables) -> tuple[Holding, Placement]:
    """Ask Slurm what the job holds. Its variables do not say how much memory that is."""
    environment.refuse_heterogeneous(env)
    holding = Slurm().holding(env["SLURM_JOB_ID"])
    if holding and holding.state in ("COMPLETING", "CANCELLED") and not job.scheduler.is_borrowed:
        raise Cancelled(f"job {job.label} has ended: it was cancelled.")
    if not holding or holding.state != "RUNNING" or not holding.shares:
        raise UsageError(
            f"SLURM_JOB_ID names job {job.id}, which is not running.",
            "Leave that job's shell, or unset the variable.",
        )
    shares, tasks = holding.shares, environment.task_counts(env)
    tasks = tasks if len(tasks) == len(shares) else []
    if job.scheduler.is_borrowed or sum(tasks) != job.vm_count:
        shares = first_hosts(request, shares, job.id)
        tasks = counts_in(request, list(shares.values()), tasks)
    return holding, place(request, shares, tasks)


class SlurmAllocation(ScheduledAllocation):
    def __init__(
        self,
        settings: Settings,
        request: Request,
        job: Job,
        env: environment.Variables,
        salloc: Salloc | None = None,
    ) -> None:
        """Take over the job whose variables are in `env`."""
        self._env = env
        self._salloc = salloc
        self._holding, placement = fit(request, job, env)
        self._asked_at = time.monotonic()
        self._verdict: Ending | None = None  # the first end that srun or salloc has announced
        self._explanation: Ending | None = None  # a later line about the same
        self._was_asked_to_end = False  # by vclust's own cancel
        self._addresses: Future[dict[str, str]] = Future()
        self._look_again = threading.Event()
        # Slurm counts in whole minutes, and an admin may raise its limit.
        is_own_limit = job.scheduler.is_borrowed or (request.time_limit or 0) % 60
        self.time_limit = request.time_limit if is_own_limit else None
        self.variables = dict(env) if salloc else {}
        limit = self.time_limit or self._holding.time_limit
        job = replace(job, time_limit=limit).noting(number=env["SLURM_JOB_ID"])
        super().__init__(settings, request, job, placement)

    def begin(self, observer: Observer) -> None:
        self._observer = observer
        if self._salloc:
            self._salloc.on_line = self.on_output
        wanted = map(self._request.memory, self._request.templates())
        given = (slot.memory for slot in self.placement.slots)
        if least := min(
            (size for size, full in zip(given, wanted, strict=True) if size < full), default=0
        ):
            observer.on_notice(f"VMs get as little as {least} MiB, to fit the job's memory")
        observer.on_turn(False)

    def launch(self) -> tuple[spawn.Child, Hosts]:
        site, for_helper = self._settings.batch, None
        if site.spank_plugin:
            resource_set = (self._request.resource_set or "") if self._has_vms else None
            needs_password = self._access.lacks_password()
            for_helper = step.helper_request(self.job, self.placement, resource_set, needs_password)
        argv = step.command_line(self.job, self.placement, self._has_vms, for_helper)
        env = environment.for_step(self._env) | self._settings.absolute_paths()
        with commands.starting("srun"):
            child = spawn.start_piped(argv, env)
        self._issue_certificate()
        if site.spank_plugin:  # the job's result will be awaited, so gRPC loads early
            module = ("vclust.keystore.job_status",)
            threading.Thread(target=__import__, args=module, daemon=True).start()
        for work in (self._find_addresses, self._watch_limit):
            threading.Thread(target=work, daemon=True).start()
        cpus = {host: tuple(self._holding.shares[host].cpus) for host in self.placement.hosts}
        variables = environment.for_guests(self._env)
        return child, ScheduledHosts(step.HOST_VARIABLE, variables, site.spank_plugin, cpus)

    def on_output(self, line: str) -> None:
        if not (verdict := step.diagnose(line, self.placement.hosts)):
            return
        if not self._verdict:
            self._verdict = verdict
            self._observer.on_end(verdict)
        elif step.explains(verdict, self._verdict):
            self._explanation = verdict

    def on_warning(self) -> None:
        self._look_again.set()

    def wake(self) -> None:
        # srun does not pass SIGCONT on. scancel would retry for minutes on a suspended job.
        with ignored(VclustError):
            holding = Slurm().holding(self._env["SLURM_JOB_ID"])
            is_running = holding and holding.state == "RUNNING"
            if is_running and (ours := Slurm().steps().get(step_name(self.job))):
                Slurm().cancel("--signal=CONT", ours)

    def abandon(self, child: spawn.Child) -> None:
        self._verdict = self._verdict or lifecycle.failed("")  # what srun says now is our doing
        child.terminate()

    def revise(self, job: Job, ending: Ending) -> Job:
        if self._explanation and ending is self._verdict:
            job = replace(job, reason=self._explanation.reason)
        # Slurm signals a job's processes before its reason arrives.
        told, has_failed = self._verdict, job.state is State.FAILED
        is_unexplained = ending == lifecycle.signalled(signal.SIGTERM)
        if is_unexplained or (has_failed and ending.cause is not EndCause.FINISHED):
            shown = self._slurms_ending
            is_exact = told and told.state in _IMPOSED  # more so than "cancelled"
            if shown and not (shown.cause is EndCause.CANCELLED and is_exact):
                told = shown
            if told and told.cause is EndCause.HOST_FAILED:
                return job.as_failed(told.reason)
        self._was_asked_to_end = ending.cause is EndCause.CANCELLED and not told
        if not told or told.state not in _IMPOSED:
            return job
        status = 143 if job.exit_status in (0, 125) else job.exit_status
        return replace(job, state=told.state, reason=told.reason, exit_status=status)

    def release(self, job: Job) -> None:
        with ExitStack() as steps:  # in reverse order, and each even if the one before fails
            if self._salloc:
                steps.callback(self._salloc.release, job.exit_status)
            # A job that Slurm is ending may be on its way back to the queue: scancel would stop it.
            is_asked = self._was_asked_to_end and not self._verdict and job.state is State.CANCELLED
            if is_asked and not job.scheduler.is_borrowed:  # so that Slurm has it as cancelled too
                steps.callback(Slurm().cancel, job.id)
            steps.callback(super().release, job)
            self._publisher.stop()
            self._look_again.set()

    def _host_addresses(self) -> dict[str, str]:
        return self._addresses.result()

    @cached_property
    def _slurms_ending(self) -> Ending | None:
        """The job's end as slurmctld shows it."""
        with ignored(Unreachable):
            if down := Slurm().down_among(self.placement.hosts):
                return lifecycle.failed(f"its host {down[0]} failed.", EndCause.HOST_FAILED)
            holding = Slurm().holding(self._env["SLURM_JOB_ID"])
            if holding and holding.state in ENDINGS:
                return ENDINGS[holding.state]
            # A job's end reaches each host separately, and only the first reports its cause.
            is_untold = not self._verdict or (
                self._verdict.cause in _MUTE and not self._explanation
            )
            if holding and holding.state == "COMPLETING" and is_untold:  # it hides which
                is_late = holding.seconds_left is not None and holding.seconds_left <= 0
                return lifecycle.TIMED_OUT if is_late else lifecycle.CANCELLED
        return None

    def _find_addresses(self) -> None:
        """Ask Slurm for the hosts' addresses, since a node's name need not resolve."""
        found = {}
        with ignored(VclustError):
            found = Slurm().addresses(self.placement.hosts)
        self._addresses.set_result(found)

    def _watch_limit(self) -> None:
        """End just ahead of Slurm. Its warning may be a minute early, and its limit may change."""
        margin = self._settings.grace_period + _LIMIT_MARGIN
        holding, asked_at = self._holding, self._asked_at
        while True:
            left = None
            if holding.time_limit and holding.seconds_left is not None:
                left = holding.seconds_left - min(margin, holding.time_limit / 4)
                left -= time.monotonic() - asked_at
                if left < 1 and holding.state == "RUNNING":
                    self._observer.on_end(lifecycle.TIMED_OUT)
                    return
            self._look_again.wait(None if left is None else max(left, 1))
            self._look_again.clear()
            if self._publisher.stopped.is_set():
                return
            with ignored(Unreachable):
                if latest := Slurm().holding(self._env["SLURM_JOB_ID"]):
                    holding, asked_at = latest, time.monotonic()
