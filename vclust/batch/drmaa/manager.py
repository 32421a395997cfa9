"""Starts, finds and ends a user's jobs under Grid Engine or PBS.

DRMAA tells of those that vclust has submitted, and their launchers' status files of the others.
"""

import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ...jobs.cluster_dir import clear_abandoned
from ...jobs.directory import JobDirectory
from ...jobs.reconcile import Liveness, Observation, reconcile
from ...jobs.record import Job
from ...model.errors import Cause, Denied, Unreachable, UsageError, VclustError
from ...model.findings import FAILURE, WARNING, Finding, examine
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ..manager import Handover
from ..scheduled.manager import ScheduledManager, Standing, settle
from . import environment, states
from .status_files import BEAT_SECONDS, StatusFiles

if TYPE_CHECKING:
    from .allocation import DrmaaAllocation
    from .session import Session

# Of a launcher's silence.
_LOST_SECONDS = 5 * BEAT_SECONDS  # if its port is closed too
_STALE_SECONDS = 60
_CERTAIN_SECONDS = 3600  # until then, a firewall may be what refuses, and nothing is cleaned up
_RELEASE_SECONDS = 600  # after a job's result, in which the scheduler may still have it


class DrmaaManager(ScheduledManager):
    name = "drmaa"
    here = "grid"  # DRMAA has no name for a cluster
    _directive: re.Match[bytes] | None = None

    def session(self, job: Job | None = None) -> "closing[Session]":
        from .session import Session

        return closing(Session(self.settings.batch.grid, job.scheduler.contact if job else ""))

    def refine(self, request: Request, script: bytes) -> Request:
        self._directive = re.search(rb"^#(\$|PBS|SBATCH)(?=\s)", script, re.M)
        return request

    def allocate(self, request: Request, reporter: Reporter) -> "DrmaaAllocation":
        from .submission import allocate

        return allocate(self, request, reporter)

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        from .submission import submit

        if self._directive:
            kind = self._directive[0].decode()
            reporter.notice(f"the script's {kind} lines are not read; give them with --native")
        return submit(self, request, handover, reporter)

    def adopt(self, arguments: list[str]) -> "DrmaaAllocation":
        from .submission import adopt

        self.sweep()  # on a compute node, no other command may come to do it
        return adopt(self, Path(arguments[0]))

    def present(self) -> str | None:
        return environment.job_id(os.environ)

    def record_of(self, job_id: str) -> Job | None:
        is_id = re.fullmatch(r"[0-9]{1,12}(_[0-9]{1,10})?", job_id)
        job = self.store.find(self.here, job_id) if is_id else None
        return job and _with_exit(job)

    def cancel(self, job: Job) -> None:
        with ignored(VclustError):
            job = self.current(job)
        if not job.scheduler.is_borrowed and job.state in (State.PENDING, State.SUSPENDED):
            self._terminate(job)
            return
        # The scheduler would kill the VMs at once, and the job's command is promised some time.
        StatusFiles(job).note_cancel()  # the launcher finds it at its next beat, even without etcd
        with ignored(VclustError, OSError):
            super().cancel(job)

    def kill(self, job: Job, force: bool) -> None:
        job = self._reread(job)
        if not job.scheduler.is_borrowed:
            self._terminate(job)
        elif self._has_launcher_here(job):
            self._signal_launcher(job, signal.SIGKILL)
        elif force:
            self.directory(job).write_outcome(job.as_lost(time.time()))
        else:
            raise VclustError(
                f"job {job.label} does not answer.",
                f"End all of it with `qdel {job.scheduler.native_id}`; if it has ended already, "
                "add --force.",
                Cause.LAUNCHER,
            )

    def explain_delay(self, job: Job) -> str:
        if not self._reread(job).state.ended:
            return ""
        return (
            f"job {job.label} has ended, and the scheduler still lists it. "
            f"To wait on, run: vclust wait {job.id}"
        )

    def diagnose(self) -> Iterator[Finding]:
        grid = self.settings.batch.grid

        def speak() -> str:
            with self.session() as session:
                session.open()
                return f"{session.system} answers"

        def find_launcher() -> str:
            if path := shutil.which(grid.launcher_words[0]):
                return path
            raise UsageError(f"there is no {grid.launcher_words[0]} on PATH")

        # Within a job, `alloc` needs no DRMAA; and only a job of several hosts needs a launcher.
        gravity = WARNING if environment.is_in_job(os.environ) else FAILURE
        yield from examine("drmaa", speak, "Load the scheduler's settings, as for qsub.", gravity)
        yield from examine("launcher", find_launcher, "Set `launcher` in batch.yaml.", WARNING)

    def _terminate(self, job: Job) -> None:
        if not _is_in_this_cell(job):
            raise UsageError(
                f"job {job.label} is in the cell {job.scheduler.cell}.", "Cancel it there."
            )
        with self.session() as session:
            session.open()  # nothing is noted of a job that stays in the queue
            StatusFiles(job).note_cancel()
            session.terminate(job.scheduler.native_id)

    def _records(self) -> list[Job]:
        return list(map(_with_exit, self.store.everything()))

    def _reread(self, job: Job) -> Job:
        return _with_exit(JobDirectory.of(job).read() or job)

    def _standing(self, job: Job) -> Standing:
        if job.state.ended:
            return Standing(self._reread(job), True)
        with self._asking(job) as standing:
            return standing(job)

    def _listing(self, ended: bool) -> list[Job]:
        jobs = self._records()
        with self.session() as session:
            live = self._ask(session, [job for job in jobs if not job.state.ended])
            return [*(job for job, _ in live), *(job for job in jobs if job.state.ended)]

    @contextmanager
    def _asking(self, job: Job) -> Iterator[Callable[[Job], Standing]]:
        # The scheduler tells how a job ended only to a session that is open at the time.
        with self.session(job) as session:
            yield lambda record: next(self._ask(session, [record]))

    def _ask(self, session: "Session", jobs: Sequence[Job]) -> Iterator[Standing]:
        ids = [job.scheduler.native_id for job in jobs if _may_be_queued(job)]
        try:
            answers = dict(zip(ids, session.status(ids) if ids else (), strict=True))
        except (Denied, UsageError) as error:  # as on a host that may not submit
            raise Unreachable(str(error)) from None
        for job in jobs:
            state, exit = "undetermined", None
            if _may_be_queued(job):
                state, exit = answers.get(job.scheduler.native_id, (state, exit))
            if exit:
                StatusFiles(job).note_exit(exit)
            job = self._reread(job)
            job = self._with_launcher(settle(job, states.view_of(state, job)))
            is_free = state in (*states.OVER, "undetermined")
            yield Standing(_with_exit(job), job.state.ended and is_free)

    def _with_launcher(self, job: Job) -> Job:
        """Reconcile a job with its launcher's beat, which is all there is of a borrowed one."""
        notes, files = job.scheduler, StatusFiles(job)
        if notes.is_borrowed and not job.state.ended and self._has_launcher_here(job):
            clear_abandoned([job.launcher_dir], self.settings.grace_period)
            job = self._reread(job)
        silence = 0 if job.state.ended else files.silence()
        is_overdue = silence >= (_LOST_SECONDS if notes.port else _STALE_SECONDS)
        if not (notes.is_borrowed and is_overdue and (not notes.port or files.is_port_closed())):
            seen = Liveness.SILENT if silence > _STALE_SECONDS else Liveness.ALIVE
            return reconcile(job, Observation(launcher=seen))
        record = self._reread(job)
        job = reconcile(record, Observation(launcher=Liveness.GONE, gone_at=time.time() - silence))
        if silence > _CERTAIN_SECONDS and not record.state.ended:
            self.directory(job).write_outcome(job)
        return job


def _is_in_this_cell(job: Job) -> bool:
    """Whether this host's scheduler is the job's. Cells may share a home, and their ids."""
    return job.scheduler.cell in ("", environment.cell())


def _may_be_queued(job: Job) -> bool:
    if job.scheduler.is_borrowed or not _is_in_this_cell(job):
        return False
    return not job.state.ended or time.time() - (job.ended_at or 0) < _RELEASE_SECONDS


def _with_exit(job: Job) -> Job:
    """Reconcile a job that has ended with what the scheduler has told of its exit."""
    if not job.state.ended:
        return job
    files = StatusFiles(job)
    was_cancelled = job.state is State.LOST and files.is_cancelled()
    return reconcile(job, Observation(exit=states.report_of(files.read_exit(), job, was_cancelled)))
