"""Has a job with `--ckpt` start again: by a requeue, or else as a new job that takes its place."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Denied, Finished, Unreachable, VclustError
from ...model.report import Reporter, describe
from ...model.states import State
from ...system.debug_log import debug, ignored
from ...system.files import refresh
from .. import outputs
from ..scheduled.submission import Restart
from .jobs import SlurmJobs
from .request import sbatch

_OUTAGE_SECONDS = 300  # for which it tries again while Slurm does not answer
_RETRY_SECONDS = 5
_IMPOSED = ("TIMEOUT", "NODE_FAIL", "PREEMPTED")


def as_waiting(job: Job) -> Job:
    """The record of an ended start for as long as the next one is awaited."""
    job = replace(job, state=State.PENDING, exit_status=None, reason="", cause=None, vm_states={})
    return job.noting(is_restarting=True)


def is_cancelled(job: Job) -> bool:
    """Whether `vclust cancel` has been run on the job, or on its array."""
    submitted, own = JobDirectory(Path(job.scheduler.submission)), job.scheduler.first_id or job.id
    return any(submitted.cancel_mark(it).exists() for it in (own, own.partition("_")[0]))


def note_grace(manager: SlurmJobs, job: Job) -> None:
    with ignored(OSError, Unreachable):
        if manager.configuration_of(job.scheduler.cluster).remembers_grace:
            _grace_mark(job).touch()


def refuse_if_over(last: Job, restarts: int) -> None:
    """Raise Finished, with the status of the `last` start, if that has left nothing to do.

    From 24.05 on, Slurm requeues a job at its first exit after a grace time, however much later.
    """
    refresh((mark := _grace_mark(last)).parent)
    is_over = last.state.ended and not last.scheduler.is_restarting
    if is_over and last.exit_status != VclustError.status and mark.exists():
        JobDirectory.of(last).write(last.noting(restarts=restarts))
        mark.unlink(missing_ok=True)  # a later requeue is the user's wish
        end = Finished(
            "the job had ended, and Slurm requeues one that it has once preempted.",
            "If you want it to go on from its checkpoint, requeue it once more.",
        )
        end.status = last.exit_status or 0
        raise end


def start_again(manager: SlurmJobs, job: Job, restart: Restart, is_ended: bool) -> bool:
    """Requeue the job, or submit its successor. Return whether it goes on under its id.

    `job` is the result of this start, which stands unless there is a next one.

    If it `is_ended`, Slurm has ended it for a cause other than scancel.
    """
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            result = _try(manager, job, restart, is_ended)
            break
        except (VclustError, OSError) as error:
            if not isinstance(error, Unreachable) or time.monotonic() > deadline:
                result = replace(
                    job, reason=f"{job.reason}; it has not restarted: {describe(error)}"
                )
                with ignored(OSError):  # if Slurm requeues it after all, it is to go on
                    _grace_mark(job).unlink()
                break
        time.sleep(_RETRY_SECONDS)
    if result:
        JobDirectory.of(job).write(result)
    return not result


def _grace_mark(job: Job) -> Path:
    return JobDirectory(Path(job.scheduler.submission)).grace_mark(job.id)


def _try(manager: SlurmJobs, job: Job, restart: Restart, is_ended: bool) -> Job | None:
    """Return the final record of this start, unless it goes on under the same id."""
    slurm = manager.slurm(job.scheduler.cluster)
    is_refused = False
    for may_requeue in (True, False):  # Slurm is then asked what has come of that
        holding = slurm.holding(job.scheduler.number)
        if is_cancelled(job):
            slurm.cancel(job.id)
            return job.as_cancelled()
        if not holding:
            return job
        if holding.is_preempted and holding.is_live:
            note_grace(manager, job)
        if holding.restarts > job.scheduler.restarts:
            return None
        is_imposed = holding.state != "CANCELLED" and (
            is_ended or holding.is_late or holding.state in _IMPOSED
        )
        if not holding.is_live and not is_imposed:
            return job.as_cancelled()
        if may_requeue:
            try:  # "only if running" never undoes a scancel
                slurm.requeue(job.id, only_if_running=holding.is_live)
            except Denied as error:
                debug("%s", error)
                is_refused = True
    if not is_refused:
        return None
    successor = _submit(manager, job, restart)
    return replace(job, reason=f"it goes on as job {successor}").noting(successor=successor)


def _submit(manager: SlurmJobs, job: Job, restart: Restart) -> str:
    notes, (_, _, index) = job.scheduler, job.id.partition("_")
    files = [outputs.literal(path) for path in JobDirectory.of(job).outputs.read() or ()]
    argv = [*restart.argv, f"--dependency=afterany:{job.id}", f"--chdir={os.getcwd()}"]
    argv += [f"--output={files[0]}", *([] if restart.merges_errors else [f"--error={files[-1]}"])]
    argv += [f"--array={index}"] if index else []
    first, starts = notes.first_id or job.id, notes.earlier_starts + notes.restarts + 1
    submitted = JobDirectory(Path(notes.submission))
    try:
        number, _ = sbatch.submit(argv, submitted, Reporter(), [first, str(starts)])
    except Unreachable as error:  # it may have been taken, and must not be there twice
        raise VclustError(str(error)) from None
    directory = manager.store.create()
    new = replace(job, id=f"{number}_{index}" if index else number, cluster=directory.path.name)
    new = replace(as_waiting(new), job_dir=str(directory.path), started_at=None, ended_at=None)
    new = new.noting(first_id=first, restarts=0, is_restarting=False)
    directory.write_submission(new)
    manager.store.link(new)
    if is_cancelled(job):  # meanwhile
        manager.slurm(notes.cluster).cancel(new.id)
    return new.id
