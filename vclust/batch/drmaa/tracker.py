"""Finds this user's jobs: by DRMAA those that vclust submitted, and others by their launchers."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.cluster_dir import clear_abandoned, cluster_path
from ...jobs.record import Job
from ...jobs.record_files import latest_record
from ...model.errors import Denied, Unreachable, UsageError
from ...model.states import State
from ...system.directories import host_name
from ..scheduled.store import Store, origin_of
from ..scheduled.tracker import Tracker
from . import states
from .session import Session, cell
from .status_files import BEAT_SECONDS, Traces, notes_of

# Of a launcher's silence.
_LOST_SECONDS = 5 * BEAT_SECONDS  # if its port is closed too
_STALE_SECONDS = 60
_CERTAIN_SECONDS = 3600  # until then, a firewall may be what refuses, and nothing is cleaned up
_RELEASE_SECONDS = 600  # after a job's result, in which the scheduler may still have it


class DrmaaTracker(Tracker):
    here = "grid"  # DRMAA has no name for a cluster

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store

    def session(self, job: Job | None = None) -> closing[Session]:
        return closing(Session(self._settings.batch.grid, notes_of(job).contact if job else ""))

    def recorded(self, job_id: str) -> Job | None:
        is_id = re.fullmatch(r"[0-9]{1,12}(_[0-9]{1,10})?", job_id)
        job = self._store.find(self.here, job_id) if is_id else None
        return job and _explained(job)

    def on_record(self) -> list[Job]:
        return list(map(_explained, self._store.everything()))

    def reread(self, job: Job) -> Job:
        return _explained(latest_record(Path(job.job_dir)) or job)

    def current(self, job: Job) -> tuple[Job, bool]:
        if job.state.ended:
            return self.reread(job), True
        with self.session(job) as session:
            return self._ask(session, [job])[0]

    def listing(self, ended: bool) -> list[Job]:
        jobs = self.on_record()
        live = [job for job in jobs if not job.state.ended]
        with self.session() as session:
            found = [job for job, _ in self._ask(session, live)]
        found += [job for job in jobs if job.state.ended]
        return [job for job in found if ended or not job.state.ended]

    @contextmanager
    def _asking(self, job: Job) -> Iterator[Callable[[Job], tuple[Job, bool]]]:
        """The scheduler tells how a job ended only to a session that is open at the time."""
        with self.session(job) as session:
            yield lambda record: self._ask(session, [record])[0]

    def _ask(self, session: Session, jobs: Sequence[Job]) -> list[tuple[Job, bool]]:
        ids = [notes_of(job).native_id for job in jobs if _may_be_queued(job) and is_here(job)]
        try:
            answers = dict(zip(ids, session.status(ids) if ids else (), strict=True))
        except (Denied, UsageError) as error:  # as on a host that may not submit
            raise Unreachable(str(error)) from None
        found = []
        for job in jobs:
            state, exit = answers.get(notes_of(job).native_id) or ("gone", None)
            if not is_here(job):
                state, exit = "undetermined", None
            if exit:
                Traces(job).note_exit(exit)
            job = record = self.reread(job)
            if origin_of(job).is_borrowed:
                job = self._by_its_launcher(job)
            elif (job := states.reconcile(job, state)).state.ended and not record.state.ended:
                self._store.note_outcome(job)
            if job.state is State.RUNNING and Traces(job).silence() > _STALE_SECONDS:
                job = replace(job, state=State.STALE)
            is_free = origin_of(job).is_borrowed or state in (*states.OVER, "undetermined")
            job = job if record.state.ended else _explained(job)
            found.append((job, job.state.ended and is_free))
        return found

    def _by_its_launcher(self, job: Job) -> Job:
        """A cluster in somebody else's job, which needs no DRMAA."""
        if not job.state.ended and origin_of(job).launcher_host == host_name():
            clear_abandoned([cluster_path(job)], self._settings.grace_period)
            job = self.reread(job)
        traces, has_port = Traces(job), notes_of(job).port
        silence = 0 if job.state.ended else traces.silence()
        if silence < (_LOST_SECONDS if has_port else _STALE_SECONDS):
            return job
        if (has_port and not traces.is_port_closed()) or (job := self.reread(job)).state.ended:
            return job
        job = job.as_lost(time.time() - silence)
        if silence > _CERTAIN_SECONDS:
            self._store.note_outcome(job)
        return job


def is_here(job: Job) -> bool:
    """Cells may share a home. Another knows nothing of it, or has its own job of that number."""
    return notes_of(job).cell in ("", cell())


def _may_be_queued(job: Job) -> bool:
    if origin_of(job).is_borrowed:
        return False
    return not job.state.ended or time.time() - (job.ended_at or 0) < _RELEASE_SECONDS


def _explained(job: Job) -> Job:
    if not job.state.ended:
        return job
    traces = Traces(job)
    return states.explain(
        job, traces.read_exit(), job.state is State.LOST and traces.is_cancelled()
    )
