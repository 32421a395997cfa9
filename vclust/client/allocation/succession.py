"""Which batch job a checkpoint's directory is for, and what a job takes over from a checkpoint."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from ...checkpoints import margin, owner, store
from ...checkpoints.store import Checkpoint
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import UsageError, os_errors_as
from ...model.report import Reporter
from ...model.request import SAVING_OPTIONS, Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import make_directory
from ...system.files import entries
from ...vm.devices import Drive
from ..jobs import Jobs
from .prepare import Prepared

_SUBMISSION_SECONDS = 600  # in which a job has a directory, and no record yet


def job_in(jobs: Jobs, job_dir: str) -> Job | None:
    """The job that has had that directory, as it is now, if it is still on record."""
    with ignored(OSError):
        record = JobDirectory(Path(job_dir)).read() if job_dir else None
        return record and jobs.current(record)
    return None


def user_of(jobs: Jobs, job_dir: str) -> str:
    """That job by name, unless it has ended."""
    if job := job_in(jobs, job_dir):
        return "" if job.state.ended else f"job {job.label}"
    with ignored(OSError):
        if job_dir and time.time() - os.stat(job_dir).st_mtime < _SUBMISSION_SECONDS:
            return "a job that is being submitted"
    return ""


def taken(directory: Path, user: str) -> UsageError:
    return UsageError(f"{directory} belongs to {user}.", "Choose another directory, or end that.")


class Succession:
    """A new job's claims. An heir goes on with the output and the task logs of the job it restores.

    Of the jobs that restore one checkpoint, at most one at a time is its heir.
    """

    def __init__(self, prepared: Prepared, takes_over: bool, reporter: Reporter) -> None:
        """With `takes_over`, the job has no command of its own, and so runs the checkpoint's."""
        self._jobs, manager, self.request, _, restored = prepared
        self._claims: dict[Path, owner.Owner | None] = {}  # each with its last owner
        self.is_heir = False
        self.request.check_saving(may_inherit=bool(restored and restored.request.ckpt))
        own = Path(self.request.ckpt) if self.request.ckpt else None
        wants_files = restored and (takes_over or restored.files.parent == own)
        if restored and wants_files and not manager.is_array(self.request):
            self._inherit(restored, reporter)
        if own := Path(self.request.ckpt) if self.request.ckpt else None:
            if own not in self._claims:
                self._make_own(own)
            _check_saving(prepared, self.request, own)

    def claim(self, token: str, job_dir: Path) -> None:
        for directory, last in self._claims.items():
            with os_errors_as(UsageError, f"cannot write to {directory}"):
                if not owner.take(
                    directory, last, token, str(directory) == self.request.ckpt, job_dir
                ):
                    raise taken(directory, "a job that has just been submitted")

    def _inherit(self, restored: Checkpoint, reporter: Reporter) -> None:
        directory, request, work = restored.files.parent, self.request, restored.work
        is_named = request.ckpt == str(directory)
        if not (is_named or restored.request.ckpt or work.batch.guest_script or work.queue):
            return
        last = owner.owner_of(directory)
        user = user_of(self._jobs, last.job_dir if last else "") or user_of(
            self._jobs, work.job_dir
        )
        if user and is_named:
            raise taken(directory, user)
        if user or not os.access(directory, os.W_OK) or (self._is_done(last) and not is_named):
            why = f"belongs to {user}" if user else "is read-only, or its work has been finished"
            unsaved = (
                ", and does not save itself" if restored.request.ckpt and not request.ckpt else ""
            )
            reporter.notice(f"{directory} {why}. So this job has an output of its own{unsaved}")
            return
        self._claims[directory], self.is_heir = last, True
        if restored.request.ckpt:
            kept = {it: getattr(restored.request, it) for it in SAVING_OPTIONS}
            kept = {name: it for name, it in kept.items() if getattr(request, name) is None}
            self.request = replace(request, ckpt=request.ckpt or str(directory), **kept)

    def _make_own(self, directory: Path) -> None:
        store.check_place(directory)
        last = owner.owner_of(directory)
        if last and (user := user_of(self._jobs, last.job_dir)):
            raise taken(directory, user)
        saved = [it for it in (directory, *entries(directory)) if (it / store.MANIFEST).exists()]
        if saved and not self._is_done(last):
            raise UsageError(
                f"{saved[0]} holds the checkpoint of another job.",
                f"Go on with that: vclust batch -r {saved[0]}. Or remove it, or choose another.",
            )
        with os_errors_as(UsageError, f"cannot make {directory}"):
            make_directory(directory)
        self._claims[directory] = last

    def _is_done(self, last: owner.Owner | None) -> bool:
        job = job_in(self._jobs, last.job_dir) if last else None
        return bool(job and job.state is State.COMPLETED)


def _check_saving(prepared: Prepared, request: Request, directory: Path) -> None:
    """Refuse what is known here to stand in the way. The job's hosts check again when it starts."""
    from ...vm.host_check import savable
    from ...vm.qemu.binary import find_qemu

    settings, plan = prepared.jobs.settings, prepared.plan
    for spec in plan.all_specs:
        if request.ckpt_every and spec.all(Drive):
            raise UsageError(
                f"--ckpt-every cannot protect {spec.name}: once it writes to its persistent drive, "
                "a checkpoint no longer matches that.",
                "Use --disk, or save only at the time limit.",
            )
        if prepared.manager.runs_here:
            savable(settings, find_qemu(settings, spec.qemu.program), spec)
    sizes = [request.memory(template) << 20 for template in request.templates()]
    seconds = (sum if prepared.manager.runs_here else max)(sizes) / margin.speed_of(directory)
    if request.time_limit:
        ahead = request.ckpt_margin or margin.margin_for(seconds, plan.grace)
        margin.check_limit(request.time_limit, ahead, seconds)
