"""The job that a command is meant for."""

import click

from ..client.jobs import Jobs
from ..jobs.record import Job
from ..model.errors import UsageError
from . import options
from .output.messages import TerminalReporter

one_job = options.group(
    click.argument("word", required=False, metavar="[JOB]", shell_complete=options.complete_job),
    options.selection,
)


def select(jobs: Jobs, word: str | None, job_id: str | None, name: str | None) -> Job:
    if word is None:
        return jobs.select(job_id, name)
    if job_id is not None or name is not None:
        raise UsageError("the job is given twice.", "Give JOB, -j or -J.")
    return jobs.select_by_word(word)


def ready_job(jobs: Jobs, job_id: str | None, name: str | None) -> Job:
    return jobs.await_ready(jobs.select(job_id, name), TerminalReporter())
