"""Starts a cluster in a Slurm job: by salloc, by sbatch, or in an allocation that is there."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Unreachable, UsageError, VclustError
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import Option, value_of
from ...model.states import State
from ...system.files import remove_tree
from .. import outputs
from ..manager import Handover
from ..scheduled import submission
from ..scheduled.manager import ScheduledManager
from . import commands, environment, sbatch
from .allocation import SlurmAllocation, fit
from .arguments import Arguments
from .salloc import Salloc

# SIGURG does nothing to a process that does not expect it.
_WARNING = Option("signal", "B:URG@60")


def allocate(manager: ScheduledManager, request: Request, reporter: Reporter) -> SlurmAllocation:
    settings, present = manager.settings, manager.present()
    # In a job that vclust has a cluster in already, `run --new` makes another job.
    if present and present != os.environ.get("VCLUST_JOB_ID"):
        environment.refuse_heterogeneous(os.environ)
        with submission.borrowed(manager, present, request, reporter) as borrowed:
            return SlurmAllocation(settings, request, borrowed, os.environ)
    arguments = Arguments("salloc", request, settings.batch.batch_args)
    if arguments.has("clusters"):
        raise UsageError("alloc runs on this host's Slurm cluster.", "For another, use batch.")
    salloc = Salloc(arguments.argv(commands.configuration(settings).counts_memory))
    job: Job | None = None

    def on_id(job_id: str) -> Job:
        nonlocal job
        job = replace(submission.create_job(manager, request), id=job_id, name=arguments.job_name)
        JobDirectory.of(job).write_submission(job)
        manager.store.link(job)
        return job

    try:
        with reporter.working():
            env = salloc.await_grant(on_id, reporter)
        return SlurmAllocation(settings, request, job or on_id(env["SLURM_JOB_ID"]), env, salloc)
    except BaseException as error:
        try:
            salloc.release(None)
        finally:
            if job:
                submission.record_failure(job, error)
        raise


def submit(
    manager: ScheduledManager, request: Request, handover: Handover, reporter: Reporter
) -> Job:
    if (present := manager.present()) and not handover.is_batch:
        environment.refuse_heterogeneous(os.environ)
        return submission.detach_here(
            manager, present, request, handover, reporter, lambda it: fit(request, it, os.environ)
        )
    job = submission.create_job(manager, request)
    directory = JobDirectory.of(job)
    with submission.removed_on_error(job):
        arguments = _for_sbatch(request, handover, manager.settings.batch.batch_args, directory)
        job = replace(job, name=arguments.job_name)
        job = job.noting(submission=job.job_dir, is_array=arguments.has("array"))
        submission.write_order(job, request, handover)
        argv = arguments.argv(commands.configuration(manager.settings).counts_memory)
    try:
        with reporter.working():
            job_id, cluster = sbatch.submit(argv, directory, reporter)
    except VclustError as error:
        if not isinstance(error, Unreachable):  # else the job may yet start
            remove_tree(directory.path)
        raise
    if cluster and cluster != manager.here:
        manager.store.note_neighbour(manager.here, cluster)
    job = replace(job, id=job_id).noting(cluster=cluster or manager.here)
    submission.note_submitted(manager.store, job, reporter)
    return job


def adopt(manager: ScheduledManager, path: Path) -> SlurmAllocation:
    """Take over a job. Each start of it, and each task of an array, is a cluster of its own."""
    (order, store), env = submission.read_order(path), os.environ
    job, restarts = order.job, int(env.get("SLURM_RESTART_COUNT", 0))
    is_restart = restarts and not job.scheduler.is_borrowed
    if job.scheduler.is_array or is_restart:
        directory = store.create()
        directory.request.symlink_to(JobDirectory(path).request)
        job = replace(job, cluster=directory.path.name, job_dir=str(directory.path))
    cluster = environment.present_cluster() or job.scheduler.cluster
    job = replace(job, id=environment.job_id(env) or job.id)
    job = job.noting(cluster=cluster, is_array=False, restarts=restarts)
    last = store.find(cluster, job.id) if is_restart else None
    # Slurm may have killed the last launcher outright, as it does in a suspended job.
    if last and last.state is not State.PENDING and not last.state.ended:
        requeued = replace(last.as_lost(time.time()), reason="it was requeued")
        JobDirectory.of(last).write_outcome(requeued)
    os.environ["VCLUST_JOB_DIR"] = str(store.root.parent)  # --export may have dropped it
    with submission.adopting(store, job):
        if order.is_batch:
            JobDirectory.of(job).outputs.write(outputs.own_files())
        return SlurmAllocation(manager.settings, order.request, job, env)


def _for_sbatch(
    request: Request, handover: Handover, site: tuple[str, ...], job: JobDirectory
) -> Arguments:
    if not handover.is_batch:
        log = Option("output", str(job.logs / "launcher.log").replace("%", "%%"))
        arguments = Arguments("sbatch", request, site, [_WARNING, Option("no-requeue")], [log])
        if arguments.has("array"):
            raise UsageError("alloc makes one cluster.", "For an array, use batch.")
        return arguments
    named = (("output", handover.output), ("error", handover.error))
    stated = [Option(name, pattern) for name, pattern in named if pattern is not None]
    is_array = Arguments("sbatch", request, site).has("array")
    default = Option("output", "vclust-%A_%a.out" if is_array else outputs.DEFAULT)
    arguments = Arguments("sbatch", request, site, [_WARNING, default], stated)
    for pattern in filter(None, (value_of(arguments.options, name) for name, _ in named)):
        if "%" not in os.path.dirname(pattern) and not arguments.has("chdir"):
            outputs.check(pattern, handover.scripts)  # Slurm would fail without a word
    return arguments
