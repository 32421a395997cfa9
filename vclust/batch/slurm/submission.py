"""Starts a cluster in a Slurm job: by salloc, by sbatch, or in an allocation that is there."""

import os
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Cause, Unreachable, UsageError, VclustError
from ...model.lifecycle import UNFINISHED_STATUS
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import Option, value_of
from ...model.states import State
from ...system.debug_log import ignored
from ...system.files import remove_tree
from .. import outputs
from ..manager import Handover
from ..pci_devices import pools_for
from ..scheduled import submission
from . import environment
from .allocation import SlurmAllocation
from .fitting import fit
from .jobs import SlurmJobs
from .request import limits, sbatch
from .request.arguments import Arguments
from .request.salloc import Salloc
from .restart import refuse_if_over


def allocate(manager: SlurmJobs, request: Request, reporter: Reporter) -> SlurmAllocation:
    settings, present = manager.settings, manager.present()
    # In a job that vclust has a cluster in already, `run --new` makes another job.
    if present and present != os.environ.get("VCLUST_JOB_ID"):
        environment.refuse_heterogeneous(os.environ)
        with submission.borrowed(manager, present, request, reporter) as borrowed:
            return SlurmAllocation(manager, request, borrowed, os.environ)
    arguments = Arguments("salloc", request, settings.batch.batch_args)
    # With several clusters, salloc says which it has chosen only once the job is granted.
    first, *others = arguments.clusters or [manager.here]
    is_known = not others and first != "all"
    argv = _argv(manager, request, arguments)
    salloc = Salloc(argv, manager.slurm(first) if is_known else None)
    job: Job | None = None

    def on_id(job_id: str, cluster: str = first) -> Job:
        nonlocal job
        job = replace(job or submission.create_job(manager, request), id=job_id)
        job = replace(job, name=arguments.job_name).noting(is_sized=arguments.is_sized)
        job = manager.placed_in(cluster, job)
        JobDirectory.of(job).write_submission(job)
        manager.store.link(job)
        return job

    try:
        with reporter.working():
            env = salloc.await_grant(on_id, reporter)
        cluster = env.get("SLURM_CLUSTER_NAME", first)
        salloc.slurm = manager.slurm(cluster)
        if not job or job.scheduler.cluster != cluster:
            job = on_id(env["SLURM_JOB_ID"], cluster)
        return SlurmAllocation(manager, request, job, env, salloc)
    except BaseException as error:
        try:
            salloc.release(None)
        finally:
            if job:
                submission.record_failure(job, error)
        raise


def submit(manager: SlurmJobs, request: Request, handover: Handover, reporter: Reporter) -> Job:
    if (present := manager.present()) and not handover.is_batch:
        environment.refuse_heterogeneous(os.environ)
        check_fit = partial(fit, manager, request, os.environ)
        return submission.detach_here(manager, present, request, handover, reporter, check_fit)
    job = submission.create_job(manager, request)
    directory = JobDirectory.of(job)
    with submission.removed_on_error(job):
        arguments = _for_sbatch(request, handover, manager.settings.batch.batch_args, directory)
        wanted = arguments.carry_warning(manager.configuration_of(manager.here))
        restart = _for_restarts(manager, arguments, directory) if request.ckpt else None
        argv = _argv(manager, request, arguments)
        if restart:
            restart.argv = arguments.argv_again()
        job = manager.placed_in(manager.here, replace(job, name=arguments.job_name)).noting(
            submission=job.job_dir,
            is_array=arguments.has("array"),
            is_sized=arguments.is_sized,
            warning=wanted.number,
            warns_script=wanted.is_for_script,
            saves=bool(request.ckpt),
        )
        submission.write_order(job, request, handover, restart)
    try:
        with reporter.working():
            job_id, cluster = sbatch.submit(argv, directory, reporter)
            limits.withdraw_if_hopeless(manager.slurm(cluster or manager.here), job_id)
    except VclustError as error:
        if not isinstance(error, Unreachable):  # else the job may yet start
            remove_tree(directory.path)
        raise
    job = manager.placed_in(cluster or manager.here, replace(job, id=job_id))
    submission.note_submitted(manager.store, job, reporter)
    return job


def adopt(
    manager: SlurmJobs, path: Path, script_env: dict[str, str] | None, chain: list[str]
) -> SlurmAllocation:
    """Take over a job. Each start of it, and each task of an array, is a cluster of its own.

    One that was submitted in the place of a requeue has a `chain`: the first id, and a count.
    """
    (order, store), env = submission.read_order(path), os.environ
    job, restarts = order.job, int(env.get("SLURM_RESTART_COUNT", 0))
    is_restart = (restarts or chain) and not job.scheduler.is_borrowed
    if chain:
        job = job.noting(first_id=chain[0], earlier_starts=int(chain[1]))
    cluster = environment.present_cluster() or job.scheduler.cluster
    job = replace(job, id=environment.job_id(env) or job.id)
    last = store.find(cluster, job.id) if is_restart else None
    last = last if last and last.scheduler.submission == job.scheduler.submission else None
    if order.restart:
        if last:
            refuse_if_over(last, restarts)
        _take_outputs(order.restart, is_first=not is_restart)
    if job.scheduler.is_array or is_restart:
        directory = store.create()
        directory.request.symlink_to(JobDirectory(path).request)
        job = replace(job, cluster=directory.path.name, job_dir=str(directory.path))
    if cluster != job.scheduler.cluster:  # its submitter has named another, or a federation has
        store.note_neighbour(job.scheduler.cluster, cluster)
    job = job.noting(cluster=cluster, is_array=False, restarts=restarts)
    if last and not last.state.ended:
        _close(last)
    os.environ["VCLUST_JOB_DIR"] = str(store.root.parent)  # --export may have dropped it
    try:
        with submission.adopting(store, job):
            job = manager.placed_in(cluster, job)  # which may have to ask slurmctld
            if order.is_batch:
                JobDirectory.of(job).outputs.write(outputs.own_files())
            facts = env, None, script_env, order.restart
            return SlurmAllocation(manager, order.request, job, *facts)
    finally:  # only now does its id lead elsewhere, and a reader must always find the job
        if last and _is_stand_in(last):
            remove_tree(Path(last.job_dir))


def _is_stand_in(record: Job) -> bool:
    """Whether it has only stood for a successor while that was in the queue."""
    notes = record.scheduler
    return record.state is State.PENDING and bool(notes.first_id) and not notes.is_restarting


def _close(last: Job) -> None:
    """Record the end of a job's earlier start."""
    if last.scheduler.is_restarting:
        last = replace(last, state=State.CHECKPOINTED, exit_status=UNFINISHED_STATUS)
        last = replace(last, reason="it was requeued to go on", cause=Cause.CHECKPOINTED)
        JobDirectory.of(last).write_outcome(last)
    elif last.state is not State.PENDING:  # Slurm has killed its launcher, as in a suspended job
        requeued = replace(
            last.as_lost(time.time()), reason="it was requeued", cause=Cause.SCHEDULER
        )
        JobDirectory.of(last).write_outcome(requeued)


def _for_restarts(
    manager: SlurmJobs, arguments: Arguments, job: JobDirectory
) -> submission.Restart:
    """Have Slurm append to the job's output, and keep its own words about a requeue out of it."""
    by_default = "append" if manager.configuration_of(manager.here).appends_output else "truncate"
    truncates = (arguments.value("open-mode") or by_default).startswith("t")
    arguments.override(Option("open-mode", "append"))
    if merges_errors := arguments.value("error") in (None, arguments.value("output")):
        arguments.override(Option("error", outputs.literal(str(job.logs)) + "/slurm-%j.log"))
    return submission.Restart([], truncates, merges_errors)


def _take_outputs(restart: submission.Restart, is_first: bool) -> None:
    if restart.merges_errors:
        os.dup2(1, 2)
    for fd in (1, 2) if restart.truncates and is_first else ():
        with ignored(OSError):  # it is a device
            os.ftruncate(fd, 0)


def _argv(manager: SlurmJobs, request: Request, arguments: Arguments) -> list[str]:
    """The command, for the settings of the first cluster that may take the job."""
    named = (name for name in arguments.clusters if name != "all")
    slurm = manager.configuration_of(next(named, manager.here))
    if manager.has_resource_sets and (pools := pools_for(request)):
        arguments.ask_for_devices(slurm, pools)
    return arguments.argv(slurm)


def _for_sbatch(
    request: Request, handover: Handover, site: tuple[str, ...], job: JobDirectory
) -> Arguments:
    if not handover.is_batch:
        log = Option("output", outputs.literal(str(job.logs / "launcher.log")))
        arguments = Arguments("sbatch", request, site, [Option("no-requeue")], [log])
        if arguments.has("array"):
            raise UsageError("alloc makes one cluster.", "For an array, use batch.")
        return arguments
    named = (("output", handover.output), ("error", handover.error))
    stated = [Option(name, pattern) for name, pattern in named if pattern is not None]
    stated += [Option("open-mode", "append")] if handover.appends else []
    is_array = Arguments("sbatch", request, site).has("array")
    default = Option("output", "vclust-%A_%a.out" if is_array else outputs.DEFAULT)
    # As sbatch does, Slurm names the job after its script.
    names = [Option("job-name", os.path.basename(script)) for script in handover.scripts[:1]]
    requeues = [Option("requeue")] if request.ckpt else []
    arguments = Arguments("sbatch", request, site, [default, *names, *requeues], stated)
    for pattern in filter(None, (value_of(arguments.options, name) for name, _ in named)):
        if "%" not in os.path.dirname(pattern) and not arguments.has("chdir"):
            outputs.check(pattern, handover.scripts)  # Slurm would fail without a word
    return arguments
