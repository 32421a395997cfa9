"""The result of a job that has ended."""

import time

from msgspec.structs import replace

from ..batch.allocation import Allocation
from ..jobs.record import Job
from ..model.errors import Cause, VclustError
from ..model.lifecycle import Lifecycle
from ..model.states import State
from ..system.debug_log import ignored
from ..system.machine import limits


def ended(
    job: Job, life: Lifecycle, allocation: Allocation, has_tasks_left: bool, drive_fault: str
) -> Job:
    """Unfinished tasks, and drives that may lack data, make it a failure."""
    state, status, reason = life.result()
    ending = life.ending
    assert ending
    job = replace(job, state=state, exit_status=status, reason=limits.named(reason))
    job = replace(job, cause=ending.cause, ended_at=time.time())
    with ignored(VclustError):  # nothing may keep the job from its release
        job = job if job.state is State.CHECKPOINTED else allocation.revise(job, ending)
    is_done = job.state is State.COMPLETED and ending.cause is not Cause.CHECKPOINTED
    if is_done and has_tasks_left:
        job = job.as_failed("it ended before its tasks had", Cause.UNFINISHED_TASKS)
        job = replace(job, exit_status=1)
    if drive_fault:
        reason = "; ".join(filter(None, (job.reason.rstrip("."), drive_fault)))
        status = job.exit_status or VclustError.status
        cause = job.cause if job.cause and job.exit_status == VclustError.status else Cause.DRIVES
        job = replace(job.as_failed(reason, cause), exit_status=status)
    return job
