"""A cluster in a Slurm job, from the grant to its release."""

import os
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack

from msgspec.structs import replace

from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Unreachable, VclustError
from ...model.lifecycle import Ending
from ...model.request import Request
from ...model.states import State
from ...protocol.hosts import Hosts, ScheduledHosts
from ...system import spawn
from ...system.debug_log import ignored
from ..allocation import Observer
from ..pci_devices import demand_for
from ..scheduled.allocation import ScheduledAllocation
from ..scheduled.placement import is_packed
from ..scheduled.submission import Restart
from . import commands, environment, restart as restarts, step
from .commands import step_name
from .fitting import fit
from .holding import Holding
from .jobs import SlurmJobs
from .request import warning
from .request.salloc import Salloc
from .states import limit_of
from .verdict import Verdict

_LIMIT_MARGIN = 5  # beyond the grace period


class SlurmAllocation(ScheduledAllocation):
    def __init__(
        self,
        manager: SlurmJobs,
        request: Request,
        job: Job,
        env: environment.Variables,
        salloc: Salloc | None = None,
        script_env: dict[str, str] | None = None,
        restart: Restart | None = None,
    ) -> None:
        """Take over the job whose variables are in `env`. A batch job has a `script_env`."""
        self._env = env
        self._manager = manager
        self._restart = restart  # if it has --ckpt
        self.array_index = job.id.partition("_")[2]
        self.restarts = job.scheduler.earlier_starts + job.scheduler.restarts
        self._salloc = salloc
        self._script_env = script_env
        self._stepd = os.getppid()
        self._slurm = manager.slurm(job.scheduler.cluster)
        self._configuration = manager.configuration_of(job.scheduler.cluster)
        self._fit = fit(manager, request, env, job)
        self._holding, self._shares, placement, *_ = self._fit
        self._asked_at = time.monotonic()
        self._addresses: Future[dict[str, str]] = Future()
        self._look_again = threading.Event()
        # Slurm counts in whole minutes, and an admin may raise its limit.
        is_own_limit = job.scheduler.is_borrowed or (request.time_limit or 0) % 60
        self.time_limit = request.time_limit if is_own_limit else None
        description = self.description = environment.description(self._fit.for_scripts(env))
        # The tasks of unequal VMs have one CPU each, and a script goes by the variable.
        if is_packed(request) and (cpus := placement.slots[0].cpus) > 1:
            description["SLURM_CPUS_PER_TASK"] = str(cpus)
        self.ports = manager.settings.port_range or self._configuration.ports
        slurms_limit = limit_of(self._holding.time_limit, request)
        job = replace(job, time_limit=self.time_limit or slurms_limit)
        job = job.noting(number=env["SLURM_JOB_ID"], submit_time=self._holding.submitted_at)
        self._verdict = Verdict(manager, job, placement.hosts, saves=bool(restart))
        super().__init__(manager.settings, request, job, placement)

    def begin(self, observer: Observer) -> None:
        self._observer = observer
        if self._restart and restarts.is_cancelled(self.job):
            observer.on_end(lifecycle.CANCELLED)
        if self._salloc:
            self._salloc.on_line = self.on_output
        wanted = map(self._request.memory, self._request.templates())
        given = (slot.memory for slot in self.placement.slots)
        if least := min(
            (size for size, full in zip(given, wanted, strict=True) if size < full), default=0
        ):
            observer.on_notice(f"VMs get as little as {least} MiB, to fit the job's memory")
        threading.Thread(target=self._await_hosts, daemon=True).start()

    def launch(self) -> tuple[spawn.Child, Hosts]:
        for_helper = None
        resource_set = (self._request.resource_set or "") if self._has_vms else None
        has_plugin = self._settings.batch.spank_plugin
        devices = demand_for(self._request, self.placement) if has_plugin else None
        if has_helper := bool(devices) or self._has_helper(resource_set):
            needs_password = self._access.lacks_password()
            for_helper = step.helper_request(
                self.job, self.placement, resource_set, needs_password, devices
            )
        hosts, gpus_each = self.placement.hosts, self._holding.gpus_per_task
        shares = {host: self._shares[host] for host in hosts}
        options = [f"--nodelist={','.join(hosts)}"] if len(hosts) < len(self._shares) else []
        if gpus_each or (devices and self._holding.gpus_per_job):
            options.append(step.ALL_GPUS)
        argv = step.command_line(self.job, self.placement, options, self._has_vms, for_helper)
        env = environment.for_step(self._env) | self._settings.absolute_paths()
        with commands.starting("srun"):
            child = spawn.start_piped(argv, env)
        self._issue_certificate()
        if has_helper:  # the job's result will be awaited, so gRPC loads early
            module = ("vclust.keystore.job_status",)
            threading.Thread(target=__import__, args=module, daemon=True).start()
        for work in (self._find_addresses, self._watch_limit):
            threading.Thread(target=work, daemon=True).start()
        cpus = {host: tuple(share.cpus) for host, share in shares.items()}
        return child, ScheduledHosts(
            step.HOST_VARIABLE,
            environment.for_guests(self._env),
            has_helper,
            cpus={} if self._configuration.hides_nodes else cpus,
            slots={host: len(numbers) for host, numbers in cpus.items()},
            may_share_cpus=self.job.scheduler.is_borrowed or self._holding.is_oversubscribed,
            gpus_per_rank=gpus_each,
            ports=self.ports,
            signals_warn=True,
        )

    def environment(self) -> dict[str, str]:
        env = dict(self._script_env or super().environment())
        if self._salloc:
            env |= self._env
        if self._script_env:
            env["VCLUST_JOB_DIR"] = os.environ["VCLUST_JOB_DIR"]
        cpus = {slot.cpus for slot in self.placement.slots}
        if is_packed(self._request) and len(cpus) == 1 and "cpus" in self._request.stated:
            env = environment.with_cpus_per_task(env, *cpus)
        if self.job.scheduler.is_sized:
            # As a share for each CPU, with which steps can run side by side.
            held = [it.memory // len(it.cpus) for it in self._shares.values()]
            if each := min(self._request.memory_per_cpu or max(held), *held):
                env.pop("SLURM_MEM_PER_NODE", None)
                env["SLURM_MEM_PER_CPU"] = str(each)
        return self._fit.for_scripts(env)

    def on_output(self, line: str) -> None:
        self._verdict.hear(line, self._observer)

    def on_signal(self, number: int, observer: Observer) -> None:
        """Do for the script, or for its steps, what Slurm would if the script were the job's."""
        notes = self.job.scheduler
        self._look_again.set()
        if notes.is_borrowed:
            super().on_signal(number, observer)
        elif number == warning.CARRIER and notes.warns_script:
            observer.on_signal(notes.warning)
        elif number == warning.CARRIER and notes.warning:
            observer.warn_ranks(notes.warning)
            with ignored(VclustError):
                steps = self._slurm.steps(notes.number).items()
                if others := [it for it, name in steps if name != step_name(self.job)]:
                    self._slurm.cancel(f"--signal={notes.warning}", *others)
        else:
            is_warning = number != signal.SIGTERM or self._verdict.outlives_term(observer)
            if is_warning or not self._restart:
                observer.on_signal(number)

    def outlives_term(self) -> bool:
        return self._verdict.outlives_term(self._observer)

    def is_evicted(self, observer: Observer) -> bool:
        return self._verdict.is_evicted(observer)

    def is_preparing_hosts(self, waited: float) -> bool:
        # The controller does not know of a prolog that runs with a host's first step.
        with ignored(Unreachable):
            holding = self._ask()
            if holding and holding.is_live and holding.is_preparing:
                return True
        return waited < self._configuration.prolog_seconds

    def wake(self) -> None:
        # srun does not pass SIGCONT on. scancel would retry for minutes on a suspended job.
        with ignored(VclustError):
            holding = self._ask()
            is_running = holding and holding.state == "RUNNING"
            if is_running and (ours := self._slurm.step_of(self.job)):
                self._slurm.cancel("--signal=CONT", ours)

    def abandon(self, child: spawn.Child) -> None:
        self._verdict.stop_hearing()
        child.terminate()

    def revise(self, job: Job, ending: Ending) -> Job:
        return self._verdict.revise(job, ending)

    def release(self, job: Job) -> None:
        with ExitStack() as steps:  # in reverse order, and each even if the one before fails
            if self._salloc:
                steps.callback(self._salloc.release, job.exit_status)
            # A job that Slurm is ending may be on its way back to the queue: scancel would stop it.
            is_asked = self._verdict.is_own_cancel and job.state is State.CANCELLED
            if (
                is_asked or (self._is_orphan and job.state.ended)
            ) and not job.scheduler.is_borrowed:
                steps.callback(self._slurm.cancel, job.id)
            steps.callback(super().release, job)
            self._publisher.stop()
            self._look_again.set()

    def release_to_restart(self, job: Job) -> None:
        assert self._restart
        try:
            self.release(restarts.as_waiting(job))
        finally:
            is_ended = self._verdict.has_taken_hosts
            is_requeued = restarts.start_again(self._manager, job, self._restart, is_ended)
            if self._is_orphan and not is_requeued:
                self._slurm.cancel(job.id)

    @property
    def _is_orphan(self) -> bool:
        """Whether its slurmstepd has died, so that nobody would tell Slurm of the script's end."""
        return bool(self._script_env) and os.getppid() != self._stepd

    @property
    def notice_seconds(self) -> float:
        """A batch script that Slurm ends keeps the time until KILL, less what a release takes."""
        if not self._script_env or self._restart or not self._verdict.is_imposed:
            return 0
        return self._configuration.kill_wait - self._settings.grace_period - _LIMIT_MARGIN

    def _has_helper(self, resource_set: str | None) -> bool:
        """Where Slurm keeps jobs private, one shows in the site's etcd only for a site network."""
        if not self._settings.batch.spank_plugin or not self._configuration.hides_jobs:
            return self._settings.batch.spank_plugin
        from ...config.networks import load_networks

        return resource_set is not None and bool(load_networks(resource_set))

    def _ask(self) -> Holding | None:
        return self._slurm.holding(self.job.scheduler.number)

    def _host_addresses(self) -> dict[str, str]:
        return self._addresses.result()

    def _await_hosts(self) -> None:
        """Start no step while hosts boot, since srun would try again only minutes later."""
        begun, most = time.monotonic(), 5 if self.job.scheduler.is_borrowed else 15
        while self._holding.state == "CONFIGURING":
            if self._publisher.stopped.wait(min(max(0.2, (time.monotonic() - begun) / 10), most)):
                return
            with ignored(OSError):  # until there is a step, this shows readers that the job lives
                os.utime(self.directory.path)
            with ignored(VclustError):
                if not (latest := self._ask()):
                    break
                self._holding, self._asked_at = latest, time.monotonic()
        self._observer.on_turn(False)

    def _find_addresses(self) -> None:
        """Ask Slurm for the hosts' addresses, since a node's name need not resolve."""
        found = {}
        with ignored(VclustError):
            found = self._slurm.addresses(self.placement.hosts)
        self._addresses.set_result(found)

    def _watch_limit(self) -> None:
        """End just ahead of Slurm. Its warning may be a minute early, and its limit may change."""
        # One that saves itself may need every second.
        margin = 0 if self._restart else self._settings.grace_period + _LIMIT_MARGIN
        holding, asked_at = self._holding, self._asked_at
        while True:
            left = None
            if self._restart and (occasion := self._verdict.eviction(holding)):
                self._observer.on_eviction(occasion)
            if holding.time_limit and holding.seconds_left is not None:
                left = holding.seconds_left - min(margin, holding.time_limit / 4)
                left -= time.monotonic() - asked_at
                self._observer.on_limit(time.monotonic() + left)
                if left < 1 and holding.state == "RUNNING":
                    self._observer.on_end(lifecycle.TIMED_OUT)
                    return
            self._look_again.wait(None if left is None else max(left, 1))
            self._look_again.clear()
            if self._publisher.stopped.is_set():
                return
            with ignored(Unreachable):
                if latest := self._ask():
                    holding, asked_at = latest, time.monotonic()
