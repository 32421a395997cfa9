"""Starts a cluster under Grid Engine or PBS: by DRMAA, or in a job that is there."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Cause, Denied, Unreachable, UsageError, VclustError, os_errors_as
from ...model.report import Reporter
from ...model.request import Request
from ...model.text import quoted
from ...system.files import remove_tree
from ...system.records import read_record, write_record
from .. import outputs
from ..manager import Handover
from ..scheduled import submission
from . import environment, remote
from .allocation import DrmaaAllocation, fit
from .manager import DrmaaManager
from .session import Session
from .specification import Specification

_SETTING = "setting.json"
_LIMIT_MARGIN = 60  # beyond the grace periods: the launcher ends the job before the scheduler does


class _Setting(Struct):
    """Where a submitted job's launcher works, and where it writes."""

    directory: str
    umask: int
    outputs: list[str]
    appends: bool = False


def allocate(manager: DrmaaManager, request: Request, reporter: Reporter) -> DrmaaAllocation:
    if not environment.is_in_job(os.environ):
        raise UsageError(
            "DRMAA cannot attach a job to this terminal.",
            "Use `vclust alloc --detach` or `vclust batch`, run this within a job of qsub's "
            "or qrsh's, or run on this host with --backend local.",
        )
    with submission.borrowed(manager, _present_id(), request, reporter) as job:
        return DrmaaAllocation(manager.settings, request, job)


def submit(manager: DrmaaManager, request: Request, handover: Handover, reporter: Reporter) -> Job:
    def check_fit(job: Job) -> None:
        fit(request, job, environment.hosts(os.environ))

    settings = manager.settings
    if environment.is_in_job(os.environ) and not handover.is_batch:
        present = _present_id()
        return submission.detach_here(manager, present, request, handover, reporter, check_fit)
    specification = Specification(request, settings.batch)
    patterns = outputs.checked_patterns(handover, request.name)
    with manager.session() as session:
        try:
            session.open()
        except Denied as error:
            raise UsageError(f"cannot open a DRMAA session: {error}") from None
        native = specification.text(session.system, 4 * settings.grace_period + _LIMIT_MARGIN)
        job = submission.create_job(manager, request)
        job = job.noting(submission=job.job_dir, contact=session.contact, cell=environment.cell())
        with submission.removed_on_error(job):
            submission.write_order(job, request, handover)
            # The environment goes by file, since qstat shows every user what the scheduler carries.
            variables = environment.for_submission() | settings.absolute_paths()
            JobDirectory.of(job).environment.write(variables)
            setting = _Setting(
                os.getcwd() if patterns else "/", _umask(), patterns, handover.appends
            )
            write_record(Path(job.job_dir, _SETTING), setting)
        job = _run_job(session, job, specification, native)
        submission.note_submitted(manager.store, job, reporter)
    return job


def adopt(manager: DrmaaManager, path: Path) -> DrmaaAllocation:
    order, store = submission.read_order(path)
    job = order.job
    if not job.scheduler.is_borrowed:
        job = _with_id(job, environment.native_id(os.environ))
    with submission.adopting(store, job):
        if setting := read_record(path / _SETTING, _Setting):
            _enter(job, setting)
        return DrmaaAllocation(manager.settings, order.request, job)


def _present_id() -> str:
    if job_id := environment.job_id(os.environ):
        return job_id
    raise UsageError(
        "this is not within a job: PE_HOSTFILE needs a job's id in JOB_ID, and PBS_NODEFILE "
        "one in PBS_JOBID.",
        "Unset the variable, or run on this host with --backend local.",
    )


def _umask() -> int:
    """This process's umask. `os.umask` cannot read it without writing, and psutil lacks it."""
    with open("/proc/self/status", "rb") as status:
        return next((int(it.split()[1], 8) for it in status if it.startswith(b"Umask:")), 0o077)


def _run_job(session: Session, job: Job, asked: Specification, native: str) -> Job:
    argv = remote.command("entry", job.job_dir)
    log = JobDirectory.of(job).logs / "launcher.log"
    try:
        return _with_id(job, session.submit(argv, asked.job_name, native, str(log), asked.is_held))
    except Denied as error:
        remove_tree(Path(job.job_dir))
        raise UsageError(f"{error} It was asked for: {native}") from None
    except Unreachable as error:  # its directory stays, since it may yet start
        raise Unreachable(f"{error} Look at qstat before you submit the job again.") from None


def _with_id(job: Job, native_id: str) -> Job:
    if not (job_id := environment.plain_id(native_id)):
        raise VclustError(
            f"the scheduler calls the job {quoted(native_id)}, which is no job id.",
            cause=Cause.SCHEDULER,
        )
    return replace(job, id=job_id).noting(native_id=native_id)


def _enter(job: Job, setting: _Setting) -> None:
    """Take on the submitter's directory and open the outputs, the same under every scheduler."""
    os.umask(setting.umask)
    with os_errors_as(
        VclustError,
        f"its first host cannot enter {setting.directory}",
        "Submit it from a directory that the hosts share.",
    ):
        os.chdir(setting.directory)
    if paths := outputs.paths(setting.outputs, job):
        for fd, path in ((1, paths[0]), (2, paths[-1])):
            with outputs.create(path, setting.appends) as file:
                os.dup2(file.fileno(), fd)
        JobDirectory.of(job).outputs.write(paths)
