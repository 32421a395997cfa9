"""Works out a job's present state from its record and from what has been observed of it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ..model.errors import Cause
from ..model.lifecycle import UNFINISHED_STATUS
from ..model.states import State
from .record import Job


class Liveness(Enum):
    """What etcd or a host says of a job's launcher."""

    UNKNOWN = auto()  # it was not asked, or cannot be reached
    ALIVE = auto()
    SILENT = auto()  # its heartbeat has lapsed, which proves nothing
    GONE = auto()


class SchedulerView(NamedTuple):
    """What a scheduler says of a job, in vclust's words."""

    state: State
    reason: str = ""  # why it waits, or why it has ended
    ended_at: float | None = None
    is_requeued: bool = False  # the record is that of an earlier start
    cause: Cause = Cause.LAUNCHER  # if it has ended, with no result from its launcher


class ExitReport(NamedTuple):
    """What a scheduler tells of a job once that has ended."""

    accounting: Mapping[str, float]
    ended_at: float | None = None
    # These explain a job whose launcher has left no result.
    is_cancelled: bool = False
    reason: str = ""
    detail: str = ""  # to follow the reason


class Observation(NamedTuple):
    """All that is known of a job beside its record. By default, nothing could be reached."""

    scheduler: SchedulerView | None = None
    launcher: Liveness = Liveness.UNKNOWN
    gone_at: float | None = None
    exit: ExitReport | None = None


def reconcile(record: Job, seen: Observation) -> Job:
    """The job as it is now.

    Read `record` after observing, since a launcher writes its result before it exits.
    """
    job = _with_scheduler(record, seen.scheduler) if seen.scheduler else record
    if not job.state.ended and seen.launcher is Liveness.GONE:
        job = job.as_lost(seen.gone_at)
    # A scheduler that is starting, suspending or ending a job accounts for its silence.
    should_beat = job.state is State.RUNNING or not (job.is_scheduled or job.state.ended)
    if should_beat and seen.launcher is Liveness.SILENT:
        job = replace(job, state=State.STALE)
    return _with_exit(job, seen.exit) if seen.exit and job.state.ended else job


def _with_scheduler(job: Job, view: SchedulerView) -> Job:
    if view.is_requeued:
        job = replace(job, state=State.PENDING, reason="", cause=None, vm_states={})
        job = replace(job, started_at=None, ended_at=None, exit_status=None)
    if job.state.ended:
        return job
    is_stranded = job.scheduler.is_restarting and not view.is_requeued
    match view.state:
        case state if state.ended and state is not State.CANCELLED and is_stranded:
            job = replace(job, state=State.CHECKPOINTED, exit_status=UNFINISHED_STATUS)
            reason = "its launcher ended before it had requeued it. Go on with: vclust batch -r DIR"
            return replace(job, reason=reason, cause=Cause.LAUNCHER, ended_at=view.ended_at)
        case state if state.ended:  # only a launcher can report success
            state = State.LOST if state is State.COMPLETED else state
            status = 143 if state in (State.CANCELLED, State.TIMEOUT) else 125
            job = replace(job, state=state, exit_status=status, reason=view.reason)
            return replace(job, cause=view.cause, ended_at=view.ended_at)
        case State.SUSPENDED | State.ENDING:
            return replace(job, state=view.state, reason="")
        case State.PENDING if job.state is State.PENDING:
            return replace(job, reason=view.reason)
        case State.RUNNING if job.state is State.PENDING:
            return replace(job, state=State.STARTING, reason="")
    return job


def _with_exit(job: Job, report: ExitReport) -> Job:
    job = replace(job, accounting=report.accounting)
    if job.state is not State.LOST:
        return job
    job = replace(job, ended_at=job.ended_at or report.ended_at)
    if report.is_cancelled and report.reason:  # as far as the scheduler tells
        return replace(job.as_cancelled(report.reason), cause=Cause.SCHEDULER)
    if report.is_cancelled:
        return job.as_cancelled()
    reason = report.reason or job.reason.removesuffix(report.detail)
    return replace(job, reason=reason + report.detail)
