"""`Jobs`: what `batch`, `alloc --detach`, `ps`, `show`, `wait`, `cancel` and `logs` do."""

import builtins
from collections.abc import Iterator
from contextlib import closing
from typing import Unpack

from ..client import jobs as client
from ..client.allocation.batch_scripts import Batch
from ..client.allocation.launcher_process import submitted
from ..client.console_logs import console_text
from ..client.job_logs import JobLogs
from ..client.tasks.logs import Logs
from ..client.tasks.queue import Tasks
from ..client.tasks.submission import log_path
from ..jobs.record import Job
from ..model.tasks.ids import Choice
from ..model.tasks.task import argv_of
from ..protocol.task_calls import TaskInfo
from .arguments import (
    CommandLike,
    PathLike,
    checked_timeout,
    one_rank,
    optional_text,
    text_of,
    words_of,
)
from .notices import REPORTER
from .requests import ClusterOptions, request_of, seconds_of
from .results import JobDetails, JobInfo, VmInfo

# A job's id or name, or what was said of it earlier.
JobLike = JobInfo | str | int


class Jobs:
    """Your jobs on every backend, whether they are pending, running or have ended."""

    def start(
        self,
        definition: str | None = None,
        *,
        restore: PathLike | None = None,
        **options: Unpack[ClusterOptions],
    ) -> JobInfo:
        """Start a cluster that outlives this program, and return once it is ready."""
        return _info(submitted(request_of(definition, restore, options), None, REPORTER))

    def submit(
        self,
        definition: str | None = None,
        command: CommandLike | None = None,
        *,
        host_script: PathLike | None = None,
        guest_script: PathLike | None = None,
        output: PathLike | None = None,
        error: PathLike | None = None,
        restore: PathLike | None = None,
        ckpt: PathLike | None = None,
        ckpt_every: str | float | None = None,
        ckpt_margin: str | float | None = None,
        max_restarts: int | None = None,
        **options: Unpack[ClusterOptions],
    ) -> JobInfo:
        """Submit a batch job, and return at once. `command` runs on the job's first host.

        With `ckpt` it outlasts its time limit. As numbers, the two times are in seconds.
        """
        argv = () if command is None else argv_of(words_of(command))
        batch = Batch(argv, *map(optional_text, (host_script, guest_script, output, error)))
        saving = {
            "ckpt": optional_text(ckpt),
            "ckpt_every": seconds_of(ckpt_every),
            "ckpt_margin": seconds_of(ckpt_margin),
            "max_restarts": max_restarts,
        }
        return _info(submitted(request_of(definition, restore, options, saving), batch, REPORTER))

    def list(
        self, *, user: str | None = None, everyone: bool = False, ended: bool = False
    ) -> list[JobInfo]:
        """List a user's jobs or everyone's, and by default yours that have not ended."""
        return [_info(job) for job in client.Jobs().listing(user, everyone, ended, REPORTER)]

    def show(self, job: JobLike) -> JobDetails:
        jobs, found = _find(job)
        _, details = jobs.describe(found, REPORTER)
        vms = [VmInfo(**vm) for vm in details.pop("vms")]
        return JobDetails(**details, vms=vms)

    def wait(self, job: JobLike, timeout: float | None = None) -> JobInfo:
        """Return the job once it has ended, however it has. Raise TimeoutError."""
        jobs, found = _find(job)
        return _info(jobs.wait(found, checked_timeout(timeout)))

    def cancel(self, job: JobLike, *, force: bool = False) -> None:
        """End a job, unless it has ended, and return when all that it held is released."""
        jobs, found = _find(job)
        jobs.cancel([found], force)

    def cancel_all(self, *, force: bool = False) -> None:
        """End all of your jobs, pending ones too."""
        jobs = client.Jobs()
        jobs.cancel(jobs.unended(REPORTER), force)

    def events(self, job: JobLike) -> str:
        """The job's log of events, with which `vclust logs` begins."""
        jobs, found = _find(job)
        return console_text([jobs.event_log(found)])

    def console_log(self, job: JobLike, vm: str | int = 0) -> str:
        jobs, found = _find(job)
        return console_text(jobs.console_logs(found, one_rank(vm, found)))

    def logs(self, job: JobLike, *, follow: bool = False) -> Iterator[str]:
        """The lines of its events, consoles and services. With `follow`, they end with the job."""
        found = JobLogs(*_find(job), None, follow)
        return (line for is_last in found.rounds() for line in found.lines(is_last))

    def output_files(self, job: JobLike) -> builtins.list[str]:
        """The files to which a batch job writes: its output, then its errors if they are apart."""
        jobs, found = _find(job)
        return [str(path) for path in jobs.output_files(found)]

    def tasks(self, job: JobLike) -> builtins.list[TaskInfo]:
        with closing(Tasks(*_find(job), REPORTER)) as tasks:
            return [*tasks.describe(Choice())]


def read_task_log(file: PathLike) -> list[TaskInfo]:
    """The tasks that a log holds, without any job."""
    return list(Logs.of_file(client.Jobs(), log_path(text_of(file))).describe(Choice()))


def _find(job: JobLike) -> tuple[client.Jobs, Job]:
    jobs = client.Jobs()
    if isinstance(job, JobInfo):
        return jobs, jobs.select(f"{job.backend}:{job.id}")
    return jobs, jobs.select_by_word(str(job))


def _info(job: Job) -> JobInfo:
    return JobInfo(**client.summary(job))
