"""Joins a job's own record with what DRMAA says of it."""

import time

from msgspec.structs import replace

from ...jobs.record import Job
from ...model.states import State
from ...model.text import printable
from ...system.sockets import Message

OVER = ("done", "failed", "gone")
_WAITING = {
    "queued_active": "",
    "system_on_hold": "held by the scheduler",
    "user_on_hold": "held by its user",
    "user_system_on_hold": "held by its user and the scheduler",
}


def reconcile(job: Job, state: str) -> Job:
    """`job` must be read after `state`, since a launcher writes its result before it exits."""
    if job.state.ended:
        return job
    if state in OVER and job.state is State.PENDING:
        reason = (
            "it left the queue before its launcher started. Unless it was deleted, see "
            f"logs/launcher.log in {job.job_dir}; its hosts must share vclust and that directory, "
            "which `job-dir` in config.yaml moves"
        )
        return replace(job.as_lost(time.time()), reason=reason)
    if state in OVER:
        reason = "the scheduler ended it, and its launcher left no result"
        return replace(job.as_lost(None), reason=reason)
    if state.endswith("suspended"):
        return replace(job, state=State.SUSPENDED)
    if job.state is State.PENDING and state == "running":
        return replace(job, state=State.STARTING)
    # `undetermined`, like any state of a later DRMAA, changes nothing.
    return replace(job, reason=_WAITING.get(state, "")) if job.state is State.PENDING else job


def explain(job: Job, exit: Message, was_cancelled: bool) -> Job:
    """An ended job, with the scheduler's figures, and its cause if the launcher could give none."""
    job = replace(job, accounting=exit.get("usage", {}))
    if job.state is not State.LOST:
        return job
    job = replace(job, ended_at=job.ended_at or _end_time(exit))
    # Grid Engine calls a deleted job aborted, as it does one that it could not start.
    if was_cancelled or (exit.get("aborted") and job.started_at and not exit["signal"]):
        return job.as_cancelled()
    if exit.get("signal"):
        reason = f"it was killed by {printable(exit['signal'])}, perhaps for a limit of its queue"
        return replace(job, reason=reason)
    if exit.get("status"):
        return replace(job, reason=f"{job.reason} (it exited with status {exit['status']})")
    return job


def _end_time(exit: Message) -> float | None:
    when: float = exit.get("usage", {}).get("end_time", 0)
    return (when if when < 1e11 else when / 1000) or None  # some forks count in milliseconds
