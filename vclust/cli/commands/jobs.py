"""`ps`, `show`, `wait` and `cancel`."""

import time
from collections.abc import Callable

import click

from ...client.jobs import Jobs, summary
from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.states import State
from ...model.units import format_duration, format_size
from .. import options
from ..job_selection import chosen_job, one_job
from ..output.failures import say_end, say_late
from ..output.messages import TerminalReporter, say
from ..output.tables import format_moment, print_facts, print_json, print_table


def _elapsed(job: Job) -> str | None:
    end = job.ended_at if job.state.ended else time.time()
    return format_duration(end - job.timed_from) if end and job.timed_from else None


def _limit(job: Job) -> str | None:
    return format_duration(job.time_limit) if job.time_limit else None


def _why_pending(job: Job) -> str | None:
    return job.reason if job.reason and job.state is State.PENDING else None


@click.command()
@click.option("-a", "--all", "everyone", is_flag=True, help="The jobs of every user of the site.")
@click.option("-u", "--user", metavar="USER", help="The jobs of this user.")
@click.option("--ended", is_flag=True, help="Also those that have ended in the last 7 days.")
@options.as_json
def ps(everyone: bool, user: str | None, ended: bool, as_json: bool) -> None:
    """List your jobs."""
    jobs = Jobs().listing(user, everyone, ended, TerminalReporter())
    if as_json:
        print_json([summary(job) for job in jobs])
        return
    columns: dict[str, Callable[[Job], object]] = {
        "ID": lambda job: job.id,
        "NAME": lambda job: job.name,
        "USER": lambda job: job.user,
        "HOST": lambda job: job.placed_host,
        "STATE": lambda job: job.state,
        "TIME": _elapsed,
        "LIMIT": _limit,
        "DEFINITION": lambda job: job.definition,
    }
    if ended:
        columns["STATUS"] = lambda job: job.exit_status
    if any(map(_why_pending, jobs)):
        columns["REASON"] = _why_pending
    rows = ([cell(job) for cell in columns.values()] for job in jobs)
    spare = ["USER", "HOST", "LIMIT", "DEFINITION", "TIME"]
    if everyone:
        spare.remove("USER")
    print_table([list(columns), *rows], ["DEFINITION", "REASON"], spare)


@click.command()
@one_job
@options.as_json
def show(word: str | None, as_json: bool) -> None:
    """Describe a job and its VMs."""
    jobs, job = chosen_job(word)
    job, details = jobs.describe(job, TerminalReporter())
    if as_json:
        print_json(details)
        return
    facts = {
        **{key: details[key] for key in ("id", "name", "user", "host", "state", "definition")},
        "submitted": format_moment(job.submitted_at),
        "time": _elapsed(job),
        "limit": _limit(job),
        "cpu time": format_duration(job.usage["cpu_seconds"]) if job.usage else None,
        "exit status": job.exit_status,
        "reason": job.reason.partition("\n")[0] or None,
        "directory": details["directory"],
    }
    print_facts(facts)
    click.echo()
    columns = ("name", "template", "host", "state", "cpus")
    rows = [
        [
            *(vm[key] for key in columns),
            format_size(vm["memory"]) if vm["memory"] else None,
            ",".join(vm["addresses"].values()) or None,
        ]
        for vm in details["vms"]
    ]
    titles = [*map(str.upper, columns), "MEMORY", "ADDRESSES"]
    print_table([titles, *rows], spare=["CPUS", "MEMORY", "TEMPLATE", "HOST", "ADDRESSES"])


@click.command()
@one_job
@options.timeout("Give up after this long, with status 124. The job goes on.")
@options.as_json
def wait(word: str | None, timeout: float | None, as_json: bool) -> int:
    """Wait for a job to end, and exit with its status."""
    return await_end(*chosen_job(word), timeout, as_json)


def await_end(jobs: Jobs, job: Job, timeout: float | None = None, as_json: bool = False) -> int:
    try:
        job = jobs.wait(job, timeout)
    except TimeoutError as error:
        return say_late(str(error))
    if as_json:
        print_json(summary(job))
    elif job.reason:
        say_end(job)
    if job.holding_message:
        say(job.holding_message)
    return job.exit_status or 0


@click.command()
@click.argument("words", nargs=-1, metavar="[JOB]...", shell_complete=options.complete_job)
@options.selection
@click.option("-a", "--all", "every", is_flag=True, help="All of your jobs, pending ones too.")
@click.option(
    "--force", is_flag=True, help="Release a stale job whose host cannot say that it is gone."
)
def cancel(words: tuple[str, ...], every: bool, force: bool) -> None:
    """End jobs, and return when all that they held is released."""
    if every and (words or options.job_choice() != (None, None)):
        raise UsageError("--all means every job of yours.", "Give it, or name jobs.")
    if not every:
        chosen = [chosen_job(word)[1] for word in words or [None]]
    elif not (chosen := Jobs().unended(TerminalReporter())):
        say("you have no job to cancel.")
    for job in chosen:
        if job.state.ended:
            say(f"job {job.label} had already ended.")
    with TerminalReporter().working("waiting for the end of the job"):
        Jobs().cancel(chosen, force)
