"""Joins a job's own record with what Slurm says of it."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from ...jobs.record import Job
from ...model.states import State
from ..scheduled.store import origin_of
from .commands import Row

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_LIVE = {
    **dict.fromkeys((*_WAITING, "CONFIGURING"), State.PENDING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), State.SUSPENDED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), State.ENDING),
}
ENDINGS = {
    "COMPLETED": (State.LOST, "Slurm ended it, and its launcher left no result"),
    "FAILED": (State.FAILED, "Slurm ended it, and its launcher left no result"),
    "CANCELLED": (State.CANCELLED, "it was cancelled"),
    "REVOKED": (State.CANCELLED, "another cluster of the federation took it"),
    "PREEMPTED": (State.CANCELLED, "it was preempted"),
    "TIMEOUT": (State.TIMEOUT, "it reached its time limit"),
    "DEADLINE": (State.TIMEOUT, "it could not finish by its deadline"),
    "BOOT_FAIL": (State.FAILED, "one of its hosts did not boot"),
    "LAUNCH_FAILED": (State.FAILED, "Slurm could not start it"),
    "NODE_FAIL": (State.FAILED, "one of its hosts failed"),
    "OUT_OF_MEMORY": (State.FAILED, "it ran out of memory"),
}


def is_about(row: Row, job: Job) -> bool:
    """Slurm gives an id again in time. A batch job's script has a path that is its own."""
    origin = origin_of(job)
    return not origin.submission or os.path.basename(origin.submission) in row.command


def explain_wait(row: Row) -> str:
    """Empty until the scheduler has looked at it."""
    if row.reason not in ("None", ""):
        return row.reason
    return "" if row.state == "PENDING" else row.state.lower()


def reconcile(job: Job, row: Row | None) -> Job:
    """`job` must have been read after `row`, since a launcher writes its result before it exits."""
    origin = origin_of(job)
    if row and origin.submission and (row.restarts > origin.restarts or row.state in _WAITING):
        job = replace(job, state=State.PENDING, reason="", vm_states={})
        job = replace(job, started_at=None, ended_at=None, exit_status=None)
    if job.state.ended:
        return job
    if not row and "_" in job.id and job.job_dir == origin.submission:
        reason = "it was cancelled before it began, or its array has no such task"
        return job.as_cancelled(reason)
    if not row:
        reason = "Slurm has forgotten it, and it left no result"
        return replace(job, state=State.LOST, exit_status=125, reason=reason)
    if row.state in ENDINGS:
        state, reason = ENDINGS[row.state]
        if row.state == "FAILED" and job.state is State.PENDING:
            reason = (
                f"its launcher did not start ({row.reason}). If there is no output file, Slurm "
                "could not write it: check -o, -e and --chdir. Else see that file; its hosts must "
                f"share vclust and {job.job_dir}, which `job-dir` in config.yaml moves"
            )
        status = 143 if state in (State.CANCELLED, State.TIMEOUT) else 125
        return replace(job, state=state, exit_status=status, ended_at=row.ended_at, reason=reason)
    # Any other state is taken for running, as one that a later Slurm adds must not end a job.
    state = _LIVE.get(row.state) or (State.STARTING if job.state is State.PENDING else job.state)
    return replace(job, state=state, reason=explain_wait(row) if state is State.PENDING else "")


def is_left_over(job: Job, row: Row, before: float) -> bool:
    """Whether Slurm still runs a job that was made for a cluster that ended before that time.

    A job that started after the cluster was last known to live only has the same id. A lost
    cluster's end is when its loss was noticed, which can be days later.
    """
    origin = origin_of(job)
    if origin.is_borrowed or row.state != "RUNNING" or not job.state.ended:
        return False
    alive_at = job.started_at if job.state is State.LOST and not origin.submission else job.ended_at
    if not (row.started_at and alive_at and job.ended_at):
        return False
    return row.started_at <= alive_at and job.ended_at < before


def whole_array(array: Job, tasks: Sequence[Job]) -> Job:
    """It lives while any task does, and its result is the worst of theirs."""
    if not tasks:
        return reconcile(array, None)
    live = [task for task in tasks if not task.state.ended]
    if live:
        task = next((task for task in live if task.state is not State.PENDING), live[0])
    else:
        task = max(tasks, key=lambda task: task.exit_status or 0)
    return replace(
        array,
        state=task.state,
        exit_status=task.exit_status,
        reason=task.reason and f"task {task.id}: {task.reason}",
        ended_at=None if live else max(task.ended_at or 0 for task in tasks) or None,
    )
