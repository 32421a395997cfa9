"""Finds out whether Slurm is ending a job, and why."""

import signal
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from math import inf

from msgspec.structs import replace

from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Cause, Unreachable
from ...model.lifecycle import Ending
from ...model.states import State
from ...system.debug_log import ignored
from ..allocation import Observer
from . import restart, step
from .holding import Holding
from .jobs import SlurmJobs
from .states import ENDINGS

_KILL_SECONDS = 15  # from the line that a step is cancelled to those about its agents
_IMPOSED = (State.CANCELLED, State.TIMEOUT)
# What srun says of an agent, or of its set-up, that Slurm has signalled.
_MUTE = (Cause.NODE_AGENT_TERMINATED, Cause.NODE_AGENT)


class Verdict:
    """Slurm's word on one job's end: from srun's and salloc's lines, a TERM, and slurmctld."""

    def __init__(self, manager: SlurmJobs, job: Job, hosts: Sequence[str], saves: bool) -> None:
        """A job that `saves` has --ckpt, and some of its ends are evictions."""
        self._manager, self._job, self._hosts, self._saves = manager, job, hosts, saves
        self._slurm = manager.slurm(job.scheduler.cluster)
        self._announced: Ending | None = None  # the first end that srun or salloc has told of
        self._explanation: Ending | None = None  # a later line about the same
        self._signalled_at = -inf  # when Slurm last said that it had cancelled the step
        self._is_terminated = False  # a TERM has come, and is not known to be a warning
        self._was_asked_to_end = False  # by vclust's own cancel

    @property
    def is_imposed(self) -> bool:
        """Whether Slurm is ending the job, and so will send KILL."""
        return self._is_terminated or bool(self._announced and self._announced.state in _IMPOSED)

    @property
    def is_own_cancel(self) -> bool:
        """Whether vclust has cancelled the job, and Slurm is not ending it anyway."""
        return self._was_asked_to_end and not self._announced

    @property
    def has_taken_hosts(self) -> bool:
        """Whether Slurm has ended the job for a cause other than scancel."""
        cause = self._shown and self._shown.cause
        return self._announced in step.EVICTIONS or cause is Cause.HOST

    def hear(self, line: str, observer: Observer) -> None:
        """Read a line of srun's or salloc's."""
        if not (ending := step.diagnose(line, self._hosts)):
            return
        if ending.cause is Cause.CANCELLED:  # Slurm says so of any TERM, also of a warning
            self._signalled_at = time.monotonic()
            threading.Thread(target=self.outlives_term, args=(observer,), daemon=True).start()
        elif not self._announced:
            is_killed = time.monotonic() - self._signalled_at < _KILL_SECONDS
            self._announced = lifecycle.CANCELLED if is_killed and ending.cause in _MUTE else ending
            if self._saves and (occasion := step.EVICTIONS.get(ending)):
                observer.on_eviction(occasion)
            else:
                observer.on_end(self._announced)
        elif step.explains(ending, self._announced):
            self._explanation = ending

    def stop_hearing(self) -> None:
        """What srun says from now on is vclust's own doing."""
        self._announced = self._announced or lifecycle.failed("", Cause.OTHER)

    def outlives_term(self, observer: Observer) -> bool:
        """After a TERM, ask whether Slurm is ending the job. If so, or in doubt, end it."""
        self._is_terminated = True  # also meanwhile, since its step may end before the answer
        if self.is_evicted(observer):
            return False
        with ignored(Unreachable):
            if (holding := self._ask()) and holding.is_live:
                self._is_terminated = False
                return True
        observer.on_end(lifecycle.signalled(signal.SIGTERM))
        return False

    def is_evicted(self, observer: Observer) -> bool:
        if not self._saves:
            return False
        try:
            occasion = self.eviction(self._ask())
        except Unreachable:  # to save does no harm, and Slurm is asked again before a requeue
            occasion = self.eviction(None) or ("on Slurm's TERM" if self._is_terminated else "")
        if occasion:
            observer.on_eviction(occasion)
        return bool(occasion)

    def eviction(self, holding: Holding | None) -> str:
        """Why Slurm is taking the job's hosts, unless that is for a scancel."""
        if holding and holding.restarts > self._job.scheduler.restarts:
            return step.ON_REQUEUE
        if holding and holding.is_preempted and holding.is_live:  # in its grace time
            restart.note_grace(self._manager, self._job)
            return step.ON_PREEMPTION
        return step.EVICTIONS.get(self._announced, "") if self._announced else ""

    def revise(self, job: Job, ending: Ending) -> Job:
        """The launcher's result, with Slurm's cause in the place of what has followed from it."""
        if self._explanation and ending is self._announced:
            job = replace(job, reason=self._explanation.reason, cause=self._explanation.cause)
        # Slurm signals a job's processes before its reason arrives.
        told, has_failed = self._announced, job.state is State.FAILED
        # A script that exits on Slurm's TERM has not finished, whatever its status.
        is_unexplained = self._is_terminated or ending == lifecycle.signalled(signal.SIGTERM)
        if is_unexplained or (has_failed and ending.cause is not Cause.FINISHED):
            shown = self._shown
            is_exact = told and told.state in _IMPOSED  # more so than "cancelled"
            if shown and not (shown.cause is Cause.CANCELLED and is_exact):
                told = shown
            if told and told.cause is Cause.HOST:
                return job.as_failed(told.reason, told.cause)
        self._was_asked_to_end = ending.cause is Cause.CANCELLED and not told
        if not told or told.state not in _IMPOSED:
            return job
        status = 143 if job.exit_status in (0, 125) else job.exit_status
        return replace(
            job, state=told.state, reason=told.reason, cause=told.cause, exit_status=status
        )

    def _ask(self) -> Holding | None:
        return self._slurm.holding(self._job.scheduler.number)

    @cached_property
    def _shown(self) -> Ending | None:
        """The job's end as slurmctld shows it. If that is away, a TERM has ended the job."""
        with ignored(Unreachable):
            if down := self._slurm.down_among(self._hosts):
                return lifecycle.failed(f"its host {down[0]} failed.", Cause.HOST)
            holding = self._ask()
            if holding and holding.state in ENDINGS:
                return ENDINGS[holding.state]
            # A job's end reaches each host separately, and only the first reports its cause.
            is_untold = not self._announced or (
                self._announced.cause in _MUTE and not self._explanation
            )
            if holding and holding.state == "COMPLETING" and is_untold:  # it hides which
                return lifecycle.TIMED_OUT if holding.is_late else lifecycle.CANCELLED
            return None
        return lifecycle.CANCELLED if self._is_terminated and not self._announced else None
