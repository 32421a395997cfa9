"""Finds a user's Slurm jobs, and says how they stand, with few calls to slurmctld."""

import os
import re
import time
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from ...jobs.directory import JobDirectory
from ...jobs.reconcile import Liveness, Observation, reconcile
from ...jobs.record import Job
from ...model.errors import Unreachable, UsageError
from ...model.states import State
from ...system.debug_log import ignored
from ..scheduled.manager import ScheduledManager, Standing, settle
from . import environment, states
from .commands import Row, Slurm
from .configuration import Configuration, configuration

_STEPLESS_SECONDS = 15
# From a cluster's end until Slurm has heard of it. slurmstepd repeats its report every 15 s.
_REPORT_SECONDS = 60


class SlurmJobs(ScheduledManager):
    """The part of the backend that reads jobs' records and Slurm's queue."""

    name = "slurm"

    @cached_property
    def here(self) -> str:
        own = environment.present_cluster() if environment.is_on_a_node() else None
        return own or configuration(self.settings).cluster

    def present_cluster(self) -> str:
        return environment.present_cluster() or self.here

    def placed_in(self, cluster: str, job: Job) -> Job:
        if cluster != self.here:
            self.store.note_neighbour(self.here, cluster)
            return job.noting(cluster=cluster, cell="")
        return job.noting(cluster=cluster, cell=configuration(self.settings).controller)

    def slurm(self, cluster: str) -> Slurm:
        return Slurm(None if cluster == self.here else cluster)

    def configuration_of(self, cluster: str) -> Configuration:
        return configuration(self.settings, None if cluster == self.here else cluster)

    def present(self) -> str | None:
        return environment.job_id(os.environ)

    def record_of(self, job_id: str) -> Job | None:
        if re.fullmatch(r"[0-9]+\+[0-9]+", job_id):
            raise UsageError(f"{job_id} is part of a heterogeneous job, where vclust does not run.")
        if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job_id) or not self.store.root.exists():
            return None
        found = [job for name in self._clusters() if (job := self._lookup(name, job_id))]
        found = list(map(self.store.latest, found))
        live = (job for job in found if not job.state.ended)  # each cluster counts its own ids
        return next(live, None) or max(found, key=lambda job: job.submitted_at, default=None)

    def note_end(self, job: Job) -> None:
        """Record an end that shows only in the job's absence from Slurm."""
        record, found = JobDirectory.of(job).read(), self.current(job)
        if record and not record.state.ended and found.state.ended and found.id == record.id:
            JobDirectory.of(found).write_outcome(found)

    def write_off_lost(self) -> None:
        with ignored(Unreachable):
            listed = {job.cluster for job in self._listing(False) if not job.state.ended}
            for job in self._records():
                if not job.state.ended and job.cluster not in listed:
                    self.note_end(job)

    def _clusters(self) -> list[str]:
        """The Slurm clusters that may have this user's jobs, with the likeliest first."""
        known = [self.here, *self.store.neighbours(self.here)]
        meant = [environment.present_cluster(), *environment.named_clusters()]
        return list(dict.fromkeys([*(name for name in meant if name in known), *known]))

    def _is_of_a_namesake(self, job: Job) -> bool:
        """Whether the job went to another cluster that has this one's name, and shares its home."""
        notes = job.scheduler
        is_here = notes.cell and notes.cluster == self.here
        return bool(is_here) and notes.cell != configuration(self.settings).controller

    def _rows(self, job: Job) -> list[Row]:
        rows = self.slurm(job.scheduler.cluster).queue(job.id)
        is_array = job.scheduler.is_array
        return [row for row in rows if (is_array or row.id == job.id) and states.is_about(row, job)]

    def _records(self) -> list[Job]:
        jobs = self.store.everything()
        clusters = self._clusters() if jobs else []
        return [job for job in jobs if job.scheduler.cluster in clusters]

    def _lookup(self, cluster: str, job_id: str) -> Job | None:
        """Find a job's record. An array's task has none of its own until it starts."""
        job = self.store.find(cluster, job_id)
        array = self.store.find(cluster, job_id.partition("_")[0]) if "_" in job_id else None
        if not array or not array.scheduler.is_array:
            return job
        if job and job.scheduler.submission == array.job_dir:
            return job
        task = replace(array, id=job_id, state=State.PENDING).noting(is_array=False)
        return replace(task, exit_status=None, ended_at=None, reason="", cause=None)

    def _reread(self, job: Job) -> Job:
        notes = job.scheduler  # a batch job gets another directory each time that it starts
        latest = self._lookup(notes.cluster, job.id) if notes.submission else None
        if latest and latest.scheduler.submission == notes.submission:
            return self.store.latest(latest)
        found = JobDirectory.of(job).read()
        return found if found and found.id == job.id else job

    def _standing(self, job: Job) -> Standing:
        notes = job.scheduler
        if job.state.ended and notes.is_borrowed:
            return Standing(job, True)
        asked, rows = self._successors(job), self._rows(job)
        for successor in asked:
            rows += self.slurm(notes.cluster).queue(successor)
        record = self._reread(job)
        if self._successors(job) != asked:  # another job has just taken its place
            return self._standing(record)
        if notes.is_array:
            job = self._array(record, rows)
        else:
            job = self._settled(record, next((it for it in rows if it.id == record.id), None))
            job = self._with_step(job)
        is_free = all(row.state in (*states.ENDINGS, "REVOKED") for row in rows)
        is_over = is_free or notes.is_borrowed or job.scheduler.is_held
        return Standing(job, job.state.ended and is_over)

    def _successors(self, job: Job) -> list[str]:
        """The ids under which a job with `--ckpt`, or the tasks of such an array, go on."""
        notes, found = job.scheduler, []
        tasks = self.store.started_tasks(notes.cluster, job.id) if notes.is_array else [job.id]
        for task in sorted(tasks) if notes.saves else ():
            if (record := self._lookup(notes.cluster, task)) and record.scheduler.successor:
                found.append(self.store.latest(record).id)
        return found

    def _listing(self, ended: bool) -> list[Job]:
        if not self.store.root.exists():
            return []
        earlier = self._records() if ended else []  # before the queue, which then knows them
        jobs: list[Job] = []
        for cluster in self._clusters():
            found = [
                self._settled(job, row)
                for row in self.slurm(cluster).queue()
                if (job := self._lookup(cluster, row.id)) and states.is_about(row, job)
            ]
            jobs += map(self._with_step, found)
        seen = {(job.id, job.cluster): job for job in jobs}  # a federation lists a job twice
        jobs = list(seen.values())
        for job in earlier:
            if (job.id, job.cluster) not in seen and not job.scheduler.is_array:
                jobs.append(self._settled(JobDirectory.of(job).read() or job, None))
        return jobs

    def _settled(self, record: Job, row: Row | None) -> Job:
        """Reconcile a job with its row. Only an end that the row states is put on record."""
        if not row and not record.state.ended and self._lives_unlisted(record):
            return record
        # Under an array's own id, Slurm lists those of its tasks that were cancelled together.
        is_part = "_" in record.id or record.scheduler.is_array
        has_own_directory = not is_part or record.job_dir != record.scheduler.submission
        job = settle(record, states.view_of(row, record), bool(row) and has_own_directory)
        before = time.time() - self.settings.grace_period - _REPORT_SECONDS
        return job.noting(is_held=True) if row and states.is_left_over(job, row, before) else job

    def _lives_unlisted(self, job: Job) -> bool:
        """Whether there is cause to doubt the end of a job that Slurm does not list."""
        from ...jobs.launcher_link import answers

        return self._is_of_a_namesake(job) or answers(job)

    def _array(self, array: Job, rows: list[Row]) -> Job:
        if array.state.ended:
            return array
        cluster, queued = array.scheduler.cluster, {row.id: row for row in rows}
        ids = queued.keys() | self.store.started_tasks(cluster, array.id)
        first = filter(None, (self._lookup(cluster, task) for task in sorted(ids)))
        found = map(self.store.latest, first)
        tasks = [self._settled(task, queued.get(task.id)) for task in found]
        if not tasks or (not rows and self._is_of_a_namesake(array)):
            return self._settled(array, None)
        if (whole := states.whole_array(array, tasks)).state.ended and rows:
            JobDirectory.of(whole).write_outcome(whole)
        return whole

    def _with_step(self, job: Job) -> Job:
        """Reconcile a job in another's allocation, where only a step shows that a cluster lives."""

        def needs_step(job: Job) -> bool:
            if not job.scheduler.is_borrowed or job.state.ended:
                return False
            with ignored(OSError):  # its step may be about to come, or have just gone
                age = time.time() - Path(job.job_dir).stat().st_mtime
                return job.state is State.RUNNING or age > _STEPLESS_SECONDS
            return False

        if not needs_step(job) or self.slurm(job.scheduler.cluster).step_of(job):
            return job
        is_alive, job = self._lives_unlisted(job), self._reread(job)
        seen = Liveness.GONE if needs_step(job) and not is_alive else Liveness.UNKNOWN
        return reconcile(job, Observation(launcher=seen))
