"""Translates what Slurm says of a job into an observation."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from ...jobs.reconcile import SchedulerView
from ...jobs.record import Job
from ...model.errors import Cause
from ...model.lifecycle import CANCELLED, TIMED_OUT, imposed
from ...model.request import Request
from ...model.scheduler_options import parse_options, value_of
from ...model.states import State
from .commands import Row

_YEAR = 365 * 86400
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_LIVE = {
    **dict.fromkeys((*_WAITING, "CONFIGURING"), State.PENDING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), State.SUSPENDED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), State.ENDING),
}
_NO_RESULT = "Slurm ended it, and its launcher left no result"
PREEMPTED = imposed("it was preempted")
ENDINGS = {
    "COMPLETED": imposed(_NO_RESULT, State.LOST, Cause.LAUNCHER),
    "FAILED": imposed(_NO_RESULT, State.FAILED, Cause.LAUNCHER),
    "CANCELLED": CANCELLED,
    "PREEMPTED": PREEMPTED,
    "TIMEOUT": TIMED_OUT,
    "DEADLINE": imposed("it could not finish by its deadline", State.TIMEOUT),
    "BOOT_FAIL": imposed("one of its hosts did not boot", State.FAILED),
    "LAUNCH_FAILED": imposed("Slurm could not start it", State.FAILED),
    "NODE_FAIL": imposed("one of its hosts failed", State.FAILED, Cause.HOST),
    "OUT_OF_MEMORY": imposed("it ran out of memory", State.FAILED),
}


def is_about(row: Row, job: Job) -> bool:
    """Whether a row is this job's. Slurm reuses ids, but a script's path is the job's own."""
    if not job.scheduler.submission and job.scheduler.submit_time:
        return row.submitted_at == job.scheduler.submit_time
    return os.path.basename(job.scheduler.submission) in row.command


def explain_wait(row: Row) -> str:
    """Why a job waits. It is empty until the scheduler has looked at the job."""
    if row.reason not in ("None", ""):
        return row.reason
    return "" if row.state == "PENDING" else row.state.lower()


def limit_of(seconds: int | None, request: Request) -> int | None:
    """A job's time limit. Slurm's backfill writes a year into a job that has none."""
    written = value_of(parse_options(request.directives), "time") or ""
    is_asked = request.time_limit == _YEAR or written.startswith("365-")
    return None if seconds == _YEAR and not is_asked else seconds


def view_of(row: Row | None, job: Job) -> SchedulerView | None:
    """Translate a job's row in the queue, or its lack of one."""
    notes = job.scheduler
    if row and row.state == "REVOKED":  # another cluster of a federation has it, and does not say
        return None
    if not row and "_" in job.id and job.job_dir == notes.submission:
        reason = "it was cancelled before it began, or its array has no such task"
        return SchedulerView(State.CANCELLED, reason, cause=Cause.CANCELLED)
    if not row:
        return SchedulerView(State.LOST, "Slurm has forgotten it, and it left no result")
    is_again = bool(notes.submission) and (row.restarts > notes.restarts or row.state in _WAITING)
    if not (ending := ENDINGS.get(row.state)):
        # Any other state is taken for running, as one that a later Slurm adds must not end a job.
        state = _LIVE.get(row.state, State.RUNNING)
        return SchedulerView(state, explain_wait(row), is_requeued=is_again)
    reason = ending.reason
    if row.state == "FAILED" and (is_again or job.state is State.PENDING):
        reason = (
            f"its launcher did not start ({row.reason}). If there is no output file, Slurm "
            "could not write it: check -o, -e and --chdir. Else see that file; its hosts must "
            f"share vclust and {job.job_dir}, which `job-dir` in config.yaml moves"
        )
    return SchedulerView(ending.state or State.LOST, reason, row.ended_at, is_again, ending.cause)


def is_left_over(job: Job, row: Row, before: float) -> bool:
    """Whether Slurm still runs a job that was made for a cluster that ended before that time.

    A job that started after the cluster was last known to live only has the same id. A lost
    cluster's end is when its loss was noticed, which can be days later.
    """
    notes = job.scheduler
    if notes.is_borrowed or row.state != "RUNNING" or not job.state.ended:
        return False
    alive_at = job.started_at if job.state is State.LOST and not notes.submission else job.ended_at
    if not (row.started_at and alive_at and job.ended_at):
        return False
    return row.started_at <= alive_at and job.ended_at < before


def whole_array(array: Job, tasks: Sequence[Job]) -> Job:
    """Sum an array up: it lives while any task does, and its result is the worst of theirs."""
    live = [task for task in tasks if not task.state.ended]
    if live:
        task = next((task for task in live if task.state is not State.PENDING), live[0])
    else:
        task = max(tasks, key=lambda task: task.exit_status or 0)
    return replace(
        array,
        state=task.state,
        exit_status=task.exit_status,
        cause=task.cause,
        reason=task.reason and f"task {task.id}: {task.reason}",
        ended_at=None if live else max(task.ended_at or 0 for task in tasks) or None,
    )
