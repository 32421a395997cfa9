"""The ways in which a cluster comes to its job: salloc, sbatch, or an allocation that is there."""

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
from ..scheduled.starter import Order, Starter, record_failure
from ..scheduled.store import Origin, Store, origin_of
from . import commands, environment, sbatch
from .allocation import SlurmAllocation, fit
from .arguments import Arguments
from .salloc import Salloc

# SIGURG does nothing to a process that does not expect it.
_WARNING = Option("signal", "B:URG@60")


class SlurmStarter(Starter):
    backend = "slurm"

    def allocate(self, request: Request, reporter: Reporter) -> SlurmAllocation:
        # In a job that vclust has a cluster in already, `run --new` makes another job.
        if environment.job_id(os.environ) not in (None, os.environ.get("VCLUST_JOB_ID")):
            with self._borrowed(request, reporter) as borrowed:
                return SlurmAllocation(self._settings, request, borrowed, os.environ)
        arguments = Arguments("salloc", request, self._settings.batch.batch_args)
        if arguments.has("clusters"):
            raise UsageError("alloc runs on this host's Slurm cluster.", "For another, use batch.")
        salloc = Salloc(arguments.argv(commands.configuration(self._settings).counts_memory))
        job: Job | None = None

        def on_id(job_id: str) -> None:
            nonlocal job
            job = replace(self._new_job(request, arguments.job_name), id=job_id)
            self._store.note_submission(job)
            self._store.link(job)

        try:
            env = salloc.await_grant(on_id, reporter)
            if not job:
                on_id(env["SLURM_JOB_ID"])
            assert job
            return SlurmAllocation(self._settings, request, job, env, salloc)
        except BaseException as error:
            try:
                salloc.release(None)
            finally:
                if job:
                    record_failure(job, error)
            raise
        finally:
            reporter.progress(None)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        if environment.job_id(os.environ) and not handover.is_batch:
            return self._detach_here(request, handover, reporter)
        job = self._new_job(request, None)
        directory = JobDirectory(Path(job.job_dir))
        try:
            arguments = self._for_sbatch(request, handover, directory)
            origin = Origin(self._tracker.here, job.job_dir, arguments.has("array"))
            job = replace(job, name=arguments.job_name, scheduler=origin._asdict())
            self._write_order(job, request, handover)
            argv = arguments.argv(commands.configuration(self._settings).counts_memory)
        except BaseException:
            remove_tree(directory.path)
            raise
        try:
            job_id, cluster = sbatch.submit(argv, directory, reporter)
        except VclustError as error:
            if not isinstance(error, Unreachable):  # else the job may yet start
                remove_tree(directory.path)
            raise
        finally:
            reporter.progress(None)
        if cluster and cluster != origin.cluster:
            self._store.note_neighbour(origin.cluster, cluster)
            origin = origin._replace(cluster=cluster)
        job = replace(job, id=job_id, scheduler=origin._asdict())
        self._note_submitted(job, reporter)
        return job

    def adopt(self, path: Path) -> SlurmAllocation:
        """Each start of a batch job, and each task of an array, is a cluster of its own."""
        submission, order, env = JobDirectory(path), Order.read(path), os.environ
        store, job = Store.around(submission), order.job
        origin, restarts = origin_of(job), int(env.get("SLURM_RESTART_COUNT", 0))
        if origin.is_array or (restarts and not origin.is_borrowed):
            directory = store.create()
            directory.request.symlink_to(submission.request)
            job = replace(job, cluster=directory.path.name, job_dir=str(directory.path))
        cluster = environment.present_cluster() or origin.cluster
        origin = origin._replace(cluster=cluster, is_array=False, restarts=restarts)
        job = replace(job, id=environment.job_id(env) or job.id, scheduler=origin._asdict())
        if restarts and not origin.is_borrowed:
            _note_requeue(store, store.find(cluster, job.id))
        os.environ["VCLUST_JOB_DIR"] = str(store.root.parent)  # --export may have dropped it
        try:
            if order.is_batch:
                JobDirectory(Path(job.job_dir)).write_outputs(outputs.own_files())
            return SlurmAllocation(self._settings, order.request, job, env)
        except VclustError as error:
            record_failure(job, error)
            raise
        finally:
            store.link(job)

    def _for_sbatch(self, request: Request, handover: Handover, job: JobDirectory) -> Arguments:
        site = self._settings.batch.batch_args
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

    def _present_id(self) -> str:
        environment.refuse_heterogeneous(os.environ)
        return environment.job_id(os.environ) or ""

    def _check_fit(self, request: Request, job: Job) -> None:
        fit(request, job, os.environ)


def _note_requeue(store: Store, last: Job | None) -> None:
    """Slurm may have killed the last launcher outright, as it does in a suspended job."""
    if last and last.state is not State.PENDING and not last.state.ended:
        store.note_outcome(replace(last.as_lost(time.time()), reason="it was requeued"))
