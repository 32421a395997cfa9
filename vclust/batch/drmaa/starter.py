"""The ways in which a cluster comes to its job: DRMAA, or a job that is there."""

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Denied, Unreachable, UsageError, VclustError
from ...model.report import Reporter
from ...model.request import Request
from ...model.text import quoted
from ...system.files import remove_tree
from ...system.records import read_record, write_record
from .. import outputs
from ..manager import Handover
from ..scheduled.starter import Order, Starter, record_failure
from ..scheduled.store import Store, origin_of
from . import environment, remote
from .allocation import DrmaaAllocation, fit
from .session import Session, cell
from .specification import Specification
from .tracker import DrmaaTracker

_SETTING = "setting.json"  # where a submitted job's launcher works, and writes
_LIMIT_MARGIN = 60  # beyond the grace periods: the launcher ends the job before the scheduler does


class DrmaaStarter(Starter):
    backend = "drmaa"
    _tracker: DrmaaTracker

    def allocate(self, request: Request, reporter: Reporter) -> DrmaaAllocation:
        if not environment.is_in_job(os.environ):
            raise UsageError(
                "DRMAA cannot attach a job to this terminal.",
                "Use `vclust alloc --detach` or `vclust batch`, run this within a job of qsub's "
                "or qrsh's, or run on this host with --backend local.",
            )
        with self._borrowed(request, reporter) as job:
            return DrmaaAllocation(self._settings, request, job)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        if environment.is_in_job(os.environ) and not handover.is_batch:
            return self._detach_here(request, handover, reporter)
        specification = Specification(request, self._settings.batch)
        patterns = outputs.checked_patterns(handover, request.name)
        with self._tracker.session() as session:
            try:
                session.open()
            except Denied as error:
                raise UsageError(f"cannot open a DRMAA session: {error}") from None
            native = specification.text(
                session.system, 4 * self._settings.grace_period + _LIMIT_MARGIN
            )
            job = self._new_job(request, request.name)
            notes = {"submission": job.job_dir, "contact": session.contact, "cell": cell()}
            job = replace(job, scheduler={**job.scheduler, **notes})
            try:
                self._write_order(job, request, handover)
                self._write_setting(job, patterns)
            except BaseException:
                remove_tree(Path(job.job_dir))
                raise
            job = _submit(session, job, specification, native)
            self._note_submitted(job, reporter)
        return job

    def adopt(self, path: Path) -> DrmaaAllocation:
        order, directory = Order.read(path), JobDirectory(path)
        if origin_of(order.job).is_borrowed:
            job = order.job
        else:
            job = _with_id(order.job, environment.native_id(os.environ))
        try:
            if setting := read_record(path / _SETTING):
                _settle(job, setting)
            return DrmaaAllocation(self._settings, order.request, job)
        except VclustError as error:
            record_failure(job, error)
            raise
        finally:
            Store.around(directory).link(job)

    def _present_id(self) -> str:
        if job_id := environment.job_id(os.environ):
            return job_id
        raise UsageError(
            "this is not within a job: PE_HOSTFILE needs a job's id in JOB_ID, and PBS_NODEFILE "
            "one in PBS_JOBID.",
            "Unset the variable, or run on this host with --backend local.",
        )

    def _check_fit(self, request: Request, job: Job) -> None:
        fit(request, job, environment.hosts(os.environ))

    def _write_setting(self, job: Job, patterns: list[str]) -> None:
        """The environment goes by file, since qstat shows every user what the scheduler carries."""
        directory = JobDirectory(Path(job.job_dir))
        variables = environment.for_submission() | self._settings.absolute_paths()
        write_record(directory.environment, {"variables": variables})
        with open("/proc/self/status", "rb") as status:  # os.umask cannot read without writing
            masks = [int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")]
        place = os.getcwd() if patterns else "/"
        setting = {"directory": place, "umask": masks[0] if masks else 0o077, "outputs": patterns}
        write_record(directory.path / _SETTING, setting)


def _submit(session: Session, job: Job, asked: Specification, native: str) -> Job:
    argv = remote.command("entry", job.job_dir)
    log = JobDirectory(Path(job.job_dir)).logs / "launcher.log"
    try:
        return _with_id(job, session.submit(argv, asked.job_name, native, str(log), asked.is_held))
    except Denied as error:
        remove_tree(Path(job.job_dir))
        raise UsageError(f"{error} It was asked for: {native}") from None
    except Unreachable as error:  # its directory stays, since it may yet start
        raise Unreachable(f"{error} Look at qstat before you submit the job again.") from None


def _with_id(job: Job, native_id: str) -> Job:
    job_id = environment.plain_id(native_id)
    if not job_id:
        raise VclustError(f"the scheduler calls the job {quoted(native_id)}, which is no job id.")
    return replace(job, id=job_id, scheduler={**job.scheduler, "native_id": native_id})


def _settle(job: Job, setting: dict[str, Any]) -> None:
    """The launcher opens the output files, so their names mean the same under every scheduler."""
    os.umask(setting["umask"])
    try:
        os.chdir(setting["directory"])
    except OSError as error:
        raise VclustError(
            f"its first host cannot enter {setting['directory']}: {error.strerror}.",
            "Submit it from a directory that the hosts share.",
        ) from None
    if paths := outputs.paths(setting["outputs"], job):
        for fd, path in ((1, paths[0]), (2, paths[-1])):
            with outputs.create(path) as file:
                os.dup2(file.fileno(), fd)
        JobDirectory(Path(job.job_dir)).write_outputs(paths)
