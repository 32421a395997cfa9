"""Finds this user's jobs, and follows them, with few calls to slurmctld."""

import re
import time
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from ...config.settings import Settings
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...jobs.record_files import latest_record
from ...model.errors import UsageError, VclustError
from ...model.states import State
from ...system.debug_log import ignored
from ..scheduled.store import Store, origin_of
from ..scheduled.tracker import Tracker
from . import states
from .commands import Row, Slurm, configuration
from .environment import present_cluster

_STEPLESS_SECONDS = 15
_EXIT_SECONDS = 15  # beyond the grace period, from a cluster's end to its launcher's
_REPORT_SECONDS = 45  # slurmstepd repeats its report of a script's end every 15 s


def step_name(job: Job) -> str:
    return f"vclust-{job.cluster}"


class SlurmTracker(Tracker):
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store

    @cached_property
    def here(self) -> str:
        """The name of this host's Slurm cluster."""
        return present_cluster() or configuration(self._settings).cluster

    def slurm(self, cluster: str) -> Slurm:
        return Slurm(None if cluster == self.here else cluster)

    def recorded(self, job_id: str) -> Job | None:
        if re.fullmatch(r"[0-9]+\+[0-9]+", job_id):
            raise UsageError(f"{job_id} is part of a heterogeneous job, where vclust does not run.")
        if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job_id) or not self._store.root.exists():
            return None
        found = (self._lookup(cluster, job_id) for cluster in self._clusters())
        return next(filter(None, found), None)

    def current(self, job: Job) -> tuple[Job, bool]:
        origin = origin_of(job)
        if job.state.ended and origin.is_borrowed:
            return job, True
        rows = self.slurm(origin.cluster).queue(job.id)
        rows = [row for row in rows if origin.is_array or row.id == job.id]
        rows = [row for row in rows if states.is_about(row, job)]
        if origin.is_array:
            job = self._array(self.reread(job), rows)
        else:
            job = self._settled(self.reread(job), rows[0] if rows else None)
            job = self._with_steps(origin.cluster, [job])[0]
        is_free = origin.is_borrowed or all(row.state in states.ENDINGS for row in rows)
        return job, job.state.ended and is_free

    def reread(self, job: Job) -> Job:
        """A batch job gets another directory each time that it starts."""
        origin = origin_of(job)
        latest = self._lookup(origin.cluster, job.id) if origin.submission else None
        if latest and origin_of(latest).submission == origin.submission:
            return latest
        found = latest_record(Path(job.job_dir))
        return found if found and found.id == job.id else job

    def listing(self, ended: bool) -> list[Job]:
        """One call for each Slurm cluster. Raise Unreachable."""
        if not self._store.root.exists():
            return []
        earlier = self.on_record() if ended else []  # before the queue, which then knows them
        jobs: list[Job] = []
        for cluster in self._clusters():
            found = [
                self._settled(job, row)
                for row in self.slurm(cluster).queue()
                if (job := self._lookup(cluster, row.id)) and states.is_about(row, job)
            ]
            jobs += self._with_steps(cluster, found)
        seen = {(job.id, job.cluster) for job in jobs}
        for job in earlier:
            if (job.id, job.cluster) not in seen and not origin_of(job).is_array:
                job = latest_record(Path(job.job_dir)) or job
                jobs.append(self._settled(job, None))
        return [job for job in jobs if ended or not job.state.ended]

    def on_record(self) -> list[Job]:
        jobs = self._store.everything()
        clusters = self._clusters() if jobs else []
        return [job for job in jobs if origin_of(job).cluster in clusters]

    def _clusters(self) -> list[str]:
        return [self.here, *self._store.neighbours(self.here)]

    def _lookup(self, cluster: str, job_id: str) -> Job | None:
        """An array's task has no record of its own until it starts."""
        job = self._store.find(cluster, job_id)
        array = self._store.find(cluster, job_id.partition("_")[0]) if "_" in job_id else None
        if not array or not origin_of(array).is_array:
            return job
        if job and origin_of(job).submission == array.job_dir:
            return job
        origin = origin_of(array)._replace(is_array=False)
        task = replace(array, id=job_id, state=State.PENDING, scheduler=origin._asdict())
        return replace(task, exit_status=None, ended_at=None, reason="")

    def _settled(self, record: Job, row: Row | None) -> Job:
        job = states.reconcile(record, row)
        # Under an array's own id, Slurm lists those of its tasks that were cancelled together.
        is_part = "_" in job.id or origin_of(job).is_array
        has_own_directory = not is_part or job.job_dir != origin_of(job).submission
        if job.state.ended and not record.state.ended and has_own_directory:
            self._store.note_outcome(job)
        before = time.time() - self._settings.grace_period - _EXIT_SECONDS
        if row and states.is_left_over(job, row, before):
            self._free(job)
        return job

    def _free(self, job: Job) -> None:
        """Slurm has not heard of its end. If slurmctld is just back, the report may yet come."""
        with ignored(VclustError, OSError):
            if time.time() - JobDirectory(Path(job.job_dir)).overdue_since() > _REPORT_SECONDS:
                self.slurm(origin_of(job).cluster).cancel(job.id)

    def _array(self, array: Job, rows: list[Row]) -> Job:
        origin, queued = origin_of(array), {row.id: row for row in rows}
        if array.state.ended:
            return array
        ids = queued.keys() | set(self._store.tasks(origin.cluster, array.id))
        found = filter(None, (self._lookup(origin.cluster, task) for task in sorted(ids)))
        whole = states.whole_array(array, [self._settled(t, queued.get(t.id)) for t in found])
        if whole.state.ended:
            self._store.note_outcome(whole)
        return whole

    def _with_steps(self, cluster: str, jobs: list[Job]) -> list[Job]:
        """In somebody else's allocation, only its step shows that a cluster lives."""

        def is_doubtful(job: Job) -> bool:
            if not origin_of(job).is_borrowed or job.state.ended:
                return False
            with ignored(OSError):  # its step may be about to come, or have just gone
                age = time.time() - Path(job.job_dir).stat().st_mtime
                return job.state is State.RUNNING or age > _STEPLESS_SECONDS
            return False

        steps = self.slurm(cluster).steps() if any(map(is_doubtful, jobs)) else {}
        for index, job in enumerate(jobs):
            if is_doubtful(job) and step_name(job) not in steps:
                job = self.reread(job)
                jobs[index] = job.as_lost(None) if is_doubtful(job) else job
        return jobs
