"""Grid Engine and PBS behind the BatchManager's interface."""

import os
import re
import shutil
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...config.settings import Settings
from ...jobs.cluster_dir import clear_dead_agents
from ...jobs.record import Job
from ...model.errors import UsageError, VclustError
from ...model.findings import FAILURE, WARNING, Finding, examine
from ...model.report import Reporter
from ...model.request import Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import host_name
from ..manager import Handover
from ..scheduled.manager import ScheduledManager
from ..scheduled.store import origin_of
from . import environment
from .status_files import Traces, notes_of
from .tracker import DrmaaTracker, is_here

if TYPE_CHECKING:
    from .starter import DrmaaStarter


class DrmaaManager(ScheduledManager):
    name = "drmaa"
    _tracker: DrmaaTracker

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tracker = DrmaaTracker(settings, self._store)
        self._directive: re.Match[bytes] | None = None

    def refine(self, request: Request, script: bytes) -> Request:
        self._directive = re.search(rb"^#(\$|PBS|SBATCH)(?=\s)", script, re.M)
        return request

    def check(self, request: Request) -> None:
        super().check(request)
        if request.core_set is not None:
            raise UsageError("--core-set is for the local backend, not for a scheduler's hosts.")

    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        if self._directive:
            kind = self._directive[0].decode()
            reporter.notice(f"the script's {kind} lines are not read; give them with --native")
        return super().submit(request, handover, reporter)

    def sweep(self) -> None:
        """A deleted job's processes are all killed at once."""
        super().sweep()
        clear_dead_agents(self._settings.local_dir)

    def present(self) -> str | None:
        return environment.job_id(os.environ)

    def cancel(self, job: Job) -> None:
        """The scheduler would kill the VMs at once, and the job's command is promised some time."""
        is_borrowed, traces = origin_of(job).is_borrowed, Traces(job)
        with ignored(VclustError):
            job = self._tracker.current(job)[0]
        if not is_borrowed and job.state in (State.PENDING, State.SUSPENDED):
            self._terminate(job)
            return
        traces.note_cancel()  # the launcher finds it at its next beat, even without etcd
        with ignored(VclustError, OSError):
            self._ask_launcher(job)

    def kill(self, job: Job, force: bool) -> None:
        job = self._tracker.reread(job)
        if not origin_of(job).is_borrowed:
            self._terminate(job)
        elif origin_of(job).launcher_host == host_name():
            self._signal_launcher(job, signal.SIGKILL)
        elif force:
            self._store.note_outcome(job.as_lost(time.time()))
        else:
            raise VclustError(
                f"job {job.label} does not answer.",
                f"End all of it with `qdel {notes_of(job).native_id}`; if it has ended already, "
                "add --force.",
            )

    def diagnose(self) -> Iterator[Finding]:
        grid = self._settings.batch.grid

        def speak() -> str:
            with self._tracker.session() as session:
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
        if not is_here(job):
            raise UsageError(
                f"job {job.label} is in the cell {notes_of(job).cell}.", "Cancel it there."
            )
        with self._tracker.session() as session:
            session.open()  # nothing is noted of a job that stays in the queue
            Traces(job).note_cancel()
            session.terminate(notes_of(job).native_id)

    def _starter(self) -> "DrmaaStarter":
        from .starter import DrmaaStarter

        return DrmaaStarter(self._settings, self._store, self._tracker)
