"""The job that a command is meant for."""

import click

from ..client.jobs import Jobs
from ..jobs.record import Job
from ..model.errors import UsageError
from ..model.states import State
from . import options
from .output.messages import TerminalReporter

one_job = options.group(
    click.argument("word", required=False, metavar="[JOB]", shell_complete=options.complete_job),
    options.selection,
)


def complete_vm(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from ..client.completion import vm_names

    earlier, comma, last = begun.rpartition(",")
    names = vm_names(ctx.meta.get("job_id"), ctx.meta.get("job_name"))
    return [earlier + comma + name for name in names if name.startswith(last)]


vms_argument = click.argument("vms", shell_complete=complete_vm)


def chosen_job(word: str | None = None) -> tuple[Jobs, Job]:
    """The job that `word`, -j or -J names, or else the one that is meant by default."""
    jobs, choice = Jobs(), options.job_choice()
    if word is None:
        return jobs, jobs.select(*choice)
    if choice != (None, None):
        raise UsageError("the job is given twice.", "Give JOB, -j or -J.")
    return jobs, jobs.select_by_word(word)


def ready_job() -> tuple[Jobs, Job]:
    jobs, job = chosen_job()
    return jobs, jobs.await_ready(job, TerminalReporter())


def reachable(jobs: Jobs, job: Job) -> Job:
    """The job as soon as its node agents answer, while its VMs may still boot."""
    if job.state is State.STARTING and jobs.is_reachable(job):
        return job
    return jobs.await_ready(job, TerminalReporter())
