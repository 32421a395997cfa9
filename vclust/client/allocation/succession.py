"""Which batch job a checkpoint's directory is for, and what a job takes over from a checkpoint."""

import os
import time
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from ...checkpoints import margin, owner, store
from ...checkpoints.store import Checkpoint
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import Unreachable, UsageError, os_errors_as
from ...model.report import Reporter
from ...model.request import SAVING_OPTIONS, Request
from ...model.states import State
from ...system.debug_log import ignored
from ...system.directories import make_directory
from ...system.files import entries, is_gone
from ...vm.devices import Drive
from ..jobs import Jobs
from .prepare import Prepared

_SUBMISSION_SECONDS = 600  # in which a job has a directory, and no record yet


def job_in(jobs: Jobs, job_dir: str) -> Job | None:
    """The job that has had that directory, as it is now, if it is on record."""
    with ignored(OSError):
        record = JobDirectory(Path(job_dir)).read() if job_dir else None
        return record and jobs.current(record)
    return None


def check_free(jobs: Jobs, directory: Path, last: owner.Owner | None) -> list[Path]:
    """Raise UsageError if another job needs it. Return the checkpoints that a finished one left."""
    places = [directory, *(it for it in entries(directory) if it.name.isdecimal() and it.is_dir())]
    for place in places:
        if user := _user(jobs, owner.owner_of(place)):
            raise _taken(place, user)
    saved = [place for place in places if (place / store.MANIFEST).exists()]
    if saved and not (last and last.saves and _has_completed(jobs, last)):
        raise UsageError(
            f"{saved[0]} holds the checkpoint of another job.",
            f"Go on with that: vclust batch -r {saved[0]}. Or remove it, or choose another.",
        )
    return saved


def _user(jobs: Jobs, found: owner.Owner | None) -> str:
    """An owner by name, unless it is known to have ended."""
    if not found:
        return ""
    if job := job_in(jobs, found.job_dir):
        return "" if job.state.ended else f"job {job.label}"
    if found.job_dir and not is_gone(found.job_dir) and not os.access(found.job_dir, os.R_OK):
        return "a job of another user's"
    is_new = time.time() - found.since < _SUBMISSION_SECONDS
    is_begun = not found.job_dir or os.path.exists(found.job_dir)
    return "a job that is being submitted" if is_new and is_begun else ""


def _has_completed(jobs: Jobs, found: owner.Owner | None) -> bool:
    job = job_in(jobs, found.job_dir) if found else None
    return bool(job and job.state is State.COMPLETED)


def _taken(directory: Path, user: str) -> UsageError:
    return UsageError(f"{directory} belongs to {user}.", "Choose another directory, or end that.")


class Succession:
    """A new job's claims, which last unless the block in which it is submitted fails.

    An heir goes on with the output and the task logs of the job that it restores. Of the jobs that
    restore one checkpoint, at most one at a time is its heir.
    """

    def __init__(self, prepared: Prepared, is_batch: bool, reporter: Reporter) -> None:
        self._prepared = prepared
        self._jobs, self.request = prepared.jobs, prepared.request
        self._is_batch = is_batch
        self._reporter = reporter
        self._claims: dict[Path, owner.Owner] = {}
        self._outdated: list[Path] = []
        self.token = os.urandom(6).hex()
        self.is_heir = False

    def __enter__(self) -> Self:
        try:
            self._claim()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and failure is not Unreachable:  # after that, the job may yet start
            for directory, own in self._claims.items():
                with ignored(OSError):
                    owner.give_up(directory, own)

    def name_job(self, job_dir: Path) -> None:
        for directory, own in self._claims.items():
            with os_errors_as(UsageError, f"cannot write to {directory}"):
                owner.name_job(directory, own, job_dir)
                for place in self._outdated:  # or `batch -r` would take it for this job's
                    store.remove(place)

    def _claim(self) -> None:
        restored, manager = self._prepared.restored, self._prepared.manager
        self.request.check_saving(may_inherit=bool(restored and restored.request.ckpt))
        if restored and self._may_inherit(restored) and not manager.is_array(self.request):
            self._inherit(restored)
        if self.request.ckpt:
            if (own := Path(self.request.ckpt)) not in self._claims:
                self._make_own(own)
            _check_saving(self._prepared, self.request, own)

    def _may_inherit(self, restored: Checkpoint) -> bool:
        """Whether it has work to go on with. `alloc` leaves that of a batch job alone."""
        if restored.request.ckpt or restored.work.batch.guest_script:
            return self._is_batch
        return bool(restored.work.queue) or self.request.ckpt == str(restored.files.parent)

    def _inherit(self, restored: Checkpoint) -> None:
        directory, request = restored.files.parent, self.request
        is_named, last = request.ckpt == str(directory), owner.owner_of(directory)
        saves = is_named or bool(restored.request.ckpt and not request.ckpt)
        saver = owner.Owner(0, "", False, restored.work.job_dir)
        user = _user(self._jobs, last) or _user(self._jobs, saver)
        is_closed = not os.access(directory, os.W_OK) or _has_completed(self._jobs, last)
        if not user and (is_named or not is_closed) and not self._take(directory, last, saves):
            user = "a job that is being submitted"
        if user and is_named:
            raise _taken(directory, user)
        self.is_heir = directory in self._claims
        if not self.is_heir:
            why = f"belongs to {user}" if user else "is read-only, or its work has been finished"
            unsaved = ", and does not save itself" if saves else ""
            self._reporter.notice(f"{directory} {why}. So this job has files of its own{unsaved}")
        elif restored.request.ckpt:
            kept = {it: getattr(restored.request, it) for it in SAVING_OPTIONS}
            kept = {name: it for name, it in kept.items() if getattr(request, name) is None}
            self.request = replace(request, ckpt=request.ckpt or str(directory), **kept)

    def _make_own(self, directory: Path) -> None:
        store.check_place(directory)
        last = owner.owner_of(directory)
        self._outdated = check_free(self._jobs, directory, last)
        if not self._take(directory, last, saves=True):
            raise _taken(directory, "a job that is being submitted")

    def _take(self, directory: Path, last: owner.Owner | None, saves: bool) -> bool:
        with os_errors_as(UsageError, f"cannot write to {directory}"):
            if own := owner.take(make_directory(directory), last, self.token, saves):
                self._claims[directory] = own
        return bool(own)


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
