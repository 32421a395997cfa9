"""Translates what DRMAA says of a job into an observation."""

import time

from ...jobs.reconcile import ExitReport, SchedulerView
from ...jobs.record import Job
from ...model.states import State
from ...model.text import printable
from .status_files import Exit

OVER = ("done", "failed", "gone")
_WAITING = {
    "queued_active": "",
    "system_on_hold": "held by the scheduler",
    "user_on_hold": "held by its user",
    "user_system_on_hold": "held by its user and the scheduler",
}


def view_of(state: str, job: Job) -> SchedulerView | None:
    """Translate a job's state. `undetermined`, like any state of a later DRMAA, says nothing."""
    if state in OVER and job.state is State.PENDING:
        reason = (
            "it left the queue before its launcher started. Unless it was deleted, see "
            f"logs/launcher.log in {job.job_dir}; its hosts must share vclust and that directory, "
            "which `job-dir` in config.yaml moves"
        )
        return SchedulerView(State.LOST, reason, time.time())
    if state in OVER:
        return SchedulerView(State.LOST, "the scheduler ended it, and its launcher left no result")
    if state.endswith("suspended"):
        return SchedulerView(State.SUSPENDED)
    if state in _WAITING:
        return SchedulerView(State.PENDING, _WAITING[state])
    return SchedulerView(State.RUNNING) if state == "running" else None


def report_of(exit: Exit, job: Job, was_cancelled: bool) -> ExitReport:
    """Translate the exit information of a job that has ended."""
    when = exit.usage.get("end_time", 0)
    when = when if when < 1e11 else when / 1000  # some forks count in milliseconds
    report = ExitReport(exit.usage, when or None, was_cancelled)
    # Grid Engine calls a job aborted after any SIGKILL, as it does one that it could not start.
    if exit.aborted and job.started_at and not exit.signal and not was_cancelled:
        reason = "it was deleted with qdel, or its launcher was killed, as for a limit"
        return report._replace(is_cancelled=True, reason=reason)
    if exit.signal and not was_cancelled:
        reason = f"it was killed by {printable(exit.signal)}, perhaps for a limit of its queue"
        return report._replace(reason=reason)
    if exit.status:
        return report._replace(detail=f" (it exited with status {exit.status})")
    return report
