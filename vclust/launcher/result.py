"""The result of a job that has ended."""

import time

from msgspec.structs import replace

from ..jobs.record import Job
from ..model.errors import Cause, VclustError
from ..model.states import State
from ..system.debug_log import ignored
from ..system.machine import limits
from .cluster import Cluster


def result_of(cluster: Cluster, drive_fault: str) -> tuple[Job, bool]:
    """The job as it has ended, and whether it is to start again.

    Unfinished tasks, and drives that may lack data, make it a failure.
    """
    state, status, reason = cluster.life.result()
    ending = cluster.life.ending
    assert ending
    job = replace(cluster.job, state=state, exit_status=status, reason=limits.named(reason))
    job = replace(job, cause=ending.cause, ended_at=time.time(), tasks=cluster.task_counts)
    with ignored(VclustError):  # nothing may keep the job from its release
        job = job if job.state is State.CHECKPOINTED else cluster.allocation.revise(job, ending)
    is_done = job.state is State.COMPLETED and ending.cause is not Cause.CHECKPOINTED
    if is_done and cluster.tasks and cluster.tasks.unfinished:
        job = job.as_failed("it ended before its tasks had", Cause.UNFINISHED_TASKS)
        job = replace(job, exit_status=1)
    if drive_fault:
        reason = "; ".join(filter(None, (job.reason.rstrip("."), drive_fault)))
        status = job.exit_status or VclustError.status
        cause = job.cause if job.cause and job.exit_status == VclustError.status else Cause.DRIVES
        job = replace(job.as_failed(reason, cause), exit_status=status)
    job, goes_on = cluster.saving.conclude(job, ending)
    return job, goes_on and not drive_fault
