"""Finding, describing, awaiting and cancelling jobs."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from ..batch.backends import backends_in_use
from ..batch.manager import BatchManager
from ..config.settings import Settings, load_settings
from ..jobs.directory import JobDirectory
from ..jobs.record import RETENTION_SECONDS, Job
from ..model.definition import vm_name
from ..model.errors import Cause, UsageError, VclustError
from ..model.report import Reporter
from ..model.service import older_log
from ..model.stack.roster import Member
from ..model.states import State
from ..model.text import quoted
from ..system.debug_log import ignored
from ..system.directories import host_name, user_name
from ..system.files import refresh
from ..system.processes import CLUSTER_MARK, SESSION_MARK

_STALE_SECONDS = 0.1
_PUBLIC_FIELDS = (
    "id",
    "name",
    "user",
    "state",
    "definition",
    "host",
    "vm_count",
    "submitted_at",
    "started_at",
    "ended_at",
    "time_limit",
    "exit_status",
    "reason",
    "cause",
    "backend",
    "tasks",
    "usage",
    "accounting",
)


def summary(job: Job) -> dict[str, Any]:
    """The job as `--json` shows it."""
    plain = {"state": job.state.value, "cause": job.cause and job.cause.value}
    return {name: getattr(job, name) for name in _PUBLIC_FIELDS} | plain


def _only(jobs: list[Job]) -> Job:
    if len(jobs) > 1:
        choices = "".join(f"\n  {job.label}: {job.definition} on {job.host}" for job in jobs)
        raise UsageError("you have several jobs.", f"Choose one with -j ID or -J NAME:{choices}")
    return jobs[0]


def is_unready(job: Job) -> bool:
    """Whether a job has yet to start, or is ending without ever having been ready."""
    is_cut_short = job.state is State.ENDING and not job.started_at
    return is_cut_short or job.state in (State.PENDING, State.STARTING)


class Jobs:
    """This user's jobs. Opening them clears what any crashed launcher has left."""

    def __init__(
        self, settings: Settings | None = None, manager: BatchManager | None = None
    ) -> None:
        self.settings = settings or load_settings()
        managers = [*backends_in_use(self.settings), *([manager] if manager else [])]
        self._managers = {manager.name: manager for manager in managers}
        for manager in self._managers.values():
            manager.sweep()

    def listing(
        self, user: str | None, everyone: bool, ended: bool, reporter: Reporter
    ) -> list[Job]:
        """List a user's jobs or everyone's, and by default this user's."""
        user = user or (None if everyone else user_name())
        found = (job for m in self._managers.values() for job in m.survey(user, ended, reporter))
        return sorted(found, key=lambda job: job.order)

    def unended(self, reporter: Reporter) -> list[Job]:
        """All of this user's jobs, with each array as one. That of this process comes last."""
        return sorted(self._wholes(self.listing(None, False, False, reporter)), key=self.is_within)

    def enclosing(self) -> Job | None:
        """The job that this process runs in, if that still lives."""
        inside = os.environ.get("VCLUST_JOB_ID")
        found = self._find(inside) if inside else None
        return found if found and found.has_directory and not found.state.ended else None

    def is_within(self, job: Job) -> bool:
        outer = self.enclosing() or self._schedulers_present()
        return bool(outer and outer.cluster == job.cluster)

    def select(self, job_id: str | None = None, name: str | None = None) -> Job:
        """Find a job: by id, else by name, else the one that this process is in, else the only."""
        word = job_id  # which may also be a name
        if job_id is None and name is None:
            job_id = os.environ.get("VCLUST_JOB_ID") or None
            if job_id is None and (job := self._schedulers_present()):
                return job
        if job_id is not None:
            if job := self._find(job_id):
                return job
            if word and self._is_name(word):
                return self.select(name=word)
            raise UsageError(
                f"there is no job {quoted(job_id)}; an ended job is on record for "
                f"{RETENTION_SECONDS // 86400} days.",
                "List yours with: vclust ps --ended",
            )
        if live := [
            it for it in self._live() if (not it.is_build if name is None else it.name == name)
        ]:
            return _only(live if name is None else self._wholes(live))
        if name is None:
            raise UsageError(
                "you have no running job.",
                "Start one with `vclust alloc tiny`, or name an ended one from `vclust ps "
                "--ended`.",
            )
        known = [job for job in self.listing(None, False, True, Reporter()) if job.name == name]
        if elsewhere := [job for job in known if not job.state.ended]:
            return _only(elsewhere)
        if known:
            return self._wholes([max(known, key=lambda job: job.submitted_at)])[0]
        raise UsageError(f"no job is named {quoted(name)}.", "List yours with: vclust ps --ended")

    def select_by_word(self, word: str) -> Job:
        """Find the job that has this id, or else this name."""
        if not re.fullmatch(r"([a-z]+:)?[0-9]+([_+][0-9]+)?", word):
            return self.select(name=word)
        named = [job for job in self._live() if job.name == word and job.id != word]
        if named and not self._find(word):
            return self.select(name=word)
        if named:
            raise UsageError(
                f"{word} is one job's id, and the name of job {named[0].id}.", "Use -j or -J."
            )
        return self.select(word)

    def describe(self, job: Job, reporter: Reporter) -> tuple[Job, dict[str, Any]]:
        """The job as it is now, and all that `show` says of it."""
        manager = self._managers[job.backend]
        job, placement = manager.inspect(job, reporter)
        if job.holding_message:
            reporter.notice(job.holding_message)
        vms = [
            {"rank": rank, "name": vm_name(rank), "state": job.vm_state(rank), **slot._asdict()}
            for rank, slot in enumerate(placement.slots if placement else ())
        ]
        members = JobDirectory.of(job).read_roster().members if vms and job.has_directory else ()
        for vm, member in zip(vms, chain(members, repeat(Member(""))), strict=False):
            vm["names"] = [*member.names]
            vm["addresses"] = {link.network: link.address for link in member.links}
        return job, summary(job) | {"directory": job.job_dir or None, "vms": vms}

    def current(self, record: Job) -> Job:
        """A job as it is now, through all its restarts, as far as this host can tell."""
        manager = self._managers.get(record.backend)
        if not manager or (manager.runs_here and record.host != host_name()):
            return record
        found = manager.find(record.id) if manager.runs_here else manager.current(record)
        return (
            found if found and (record.is_scheduled or found.cluster == record.cluster) else record
        )

    def await_ready(self, job: Job, reporter: Reporter) -> Job:
        """Return the job once it takes commands. Raise if it has ended."""
        if (job := self.await_start(job, reporter)).state.ended:
            raise UsageError(job.end_message, cause=job.cause)
        return job

    def await_start(self, job: Job, reporter: Reporter) -> Job:
        """Return the job once it has started; it may have ended since. Raise if its start fails."""
        self.directory(job)  # commands reach only the jobs that this host has a record of
        if is_unready(job):
            with reporter.working():
                job = self._managers[job.backend].await_start(job, reporter)
            if job.state.ended and not job.started_at:
                raise VclustError(job.end_message, cause=job.cause)
        return job

    def is_reachable(self, job: Job) -> bool:
        """Whether its node agents are there yet."""
        return job.has_directory and bool(self.directory(job).endpoints.read())

    def wait(self, job: Job, timeout: float | None) -> Job:
        """Return the job once it has ended. Raise TimeoutError."""
        try:
            return self._managers[job.backend].wait(job, timeout)
        except TimeoutError:
            raise TimeoutError(f"job {job.label} has not ended after {timeout:g} s.") from None

    def cancel(self, jobs: Sequence[Job], force: bool = False) -> None:
        """End jobs, and return when they are released."""
        if force:
            jobs = [job for job in jobs if not self._managers[job.backend].write_off(job)]
        for job in jobs:
            manager = self._managers[job.backend]
            (manager.release_ended if job.state.ended else manager.cancel)(job)
        for job in (job for job in jobs if not job.state.ended):
            self.await_release(job, force)

    @property
    def release_seconds(self) -> float:
        """How long a release may take: commands, -b script, ranks and leftovers each get grace."""
        return 5 * self.settings.grace_period + 20

    def await_release(self, job: Job, force: bool = False) -> None:
        """Wait for a job that has been told to end, and kill it if it takes too long."""
        seconds, noted = self.release_seconds, None
        while True:
            with suppress(TimeoutError):
                self.wait(job, _STALE_SECONDS if job.state is State.STALE else seconds)
                return
            earlier, noted = noted, self._last_shutdown_note(job)
            if force or noted == earlier:
                break
        self._managers[job.backend].kill(job, force)
        try:
            self.wait(job, seconds)
        except TimeoutError:
            delay = self._managers[job.backend].explain_delay(job)
            message = delay or f"job {job.label} has not ended, even by force."
            raise VclustError(message, cause=Cause.SCHEDULER if delay else Cause.LAUNCHER) from None

    def _last_shutdown_note(self, job: Job) -> float | None:
        with ignored(UsageError):  # another user's, or an array
            refresh((directory := self.directory(job)).path)
            return directory.shutting_down_at.read()
        return None

    def event_log(self, job: Job) -> Path:
        return self.directory(job).events

    def console_logs(self, job: Job, rank: int) -> Iterator[Path]:
        """The files of a VM's console log, the older part first."""
        log = self.directory(job).logs / f"{vm_name(rank)}.log"
        return filter(Path.exists, (older_log(log), log))

    def output_files(self, job: Job) -> list[Path]:
        return [Path(path) for path in self.directory(job).outputs.read() or ()]

    def directory(self, job: Job) -> JobDirectory:
        return self._managers[job.backend].directory(job)

    def _wholes(self, jobs: list[Job]) -> list[Job]:
        """Replace tasks, which have ids like 7_1, by their whole arrays."""
        found = {f"{job.backend}:{job.id.partition('_')[0]}": job for job in jobs}
        return [("_" in job.id and self._find(whole)) or job for whole, job in found.items()]

    def _is_name(self, word: str) -> bool:
        return any(job.name == word for job in self._live()) or any(
            job.name == word for job in self.listing(None, False, True, Reporter())
        )

    def _live(self) -> list[Job]:
        return [job for manager in self._managers.values() for job in manager.jobs()]

    def _schedulers_present(self) -> Job | None:
        present = ((manager, manager.present()) for manager in self._managers.values())
        found = (manager.find(job_id) for manager, job_id in present if job_id)
        return next((job for job in found if job and not job.state.ended), None)

    def _find(self, job_id: str) -> Job | None:
        """Find a job by id. If two backends have the same, `local:7` or `slurm:7` says which."""
        backend, _, number = job_id.rpartition(":")
        managers = (m for m in self._managers.values() if backend in ("", m.name))
        found = [job for manager in managers if (job := manager.find(number))]
        marks = (os.environ.get(CLUSTER_MARK), os.environ.get(SESSION_MARK))
        found = [job for job in found if job.cluster in marks] or found
        found = [job for job in found if job.has_directory] or found
        if len(live := [job for job in found if not job.state.ended]) > 1:
            choices = " or ".join(f"{job.backend}:{job.id}" for job in live)
            raise UsageError(f"two of your jobs have the id {number}.", f"Write {choices}.")
        return max(live or found, key=lambda job: job.submitted_at, default=None)
