"""`ps`, `show`, `wait` and `cancel`."""

import time

import click

from ..api.jobs import Jobs, summary
from ..model.errors import UsageError
from ..model.job import Job, State
from ..model.units import format_duration, format_size, parse_timeout
from . import options
from .listing import print_json, print_table
from .messages import TerminalReporter, say

one_job = options.group(
    click.argument("word", required=False, metavar="[JOB]", shell_complete=options.complete_job),
    options.selection,
)


def select(jobs: Jobs, word: str | None, job_id: str | None, name: str | None) -> Job:
    if word is None:
        return jobs.select(job_id, name)
    if job_id is not None or name is not None:
        raise UsageError("the job is given twice. Give JOB, -j or -J.")
    return jobs.select_by_word(word)


def _elapsed(job: Job) -> str | None:
    end = job.ended_at if job.state.ended else time.time()
    start = job.started_at if job.job_dir else job.submitted_at  # a queue's time does not count
    return format_duration(end - start) if end and start else None


def _limit(job: Job) -> str | None:
    return format_duration(job.time_limit) if job.time_limit else None


@click.command()
@click.option("-a", "--all", "everyone", is_flag=True, help="The jobs of every user of the site.")
@click.option("-u", "--user", metavar="USER", help="The jobs of this user.")
@click.option("--ended", is_flag=True, help="Also those that have ended in the last 7 days.")
@options.as_json
@options.verbose
def ps(everyone: bool, user: str | None, ended: bool, as_json: bool) -> None:
    """List your jobs."""
    jobs = Jobs().listing(user, everyone, ended, TerminalReporter())
    if as_json:
        print_json([summary(job) for job in jobs])
        return
    rows = [
        ("ID", "NAME", "USER", "HOST", "STATE", "TIME", "LIMIT", "DEFINITION", "STATUS"),
        *(
            (
                j.id,
                j.name,
                j.user,
                None if j.job_dir and j.state is State.PENDING else j.host,
                j.state,
                _elapsed(j),
                _limit(j),
                j.definition,
                j.exit_status,
            )
            for j in jobs
        ),
    ]
    waits = ["REASON", *(j.reason if j.state is State.PENDING else "" for j in jobs)]
    print_table(
        [
            [*(row if ended else row[:-1]), *([wait or None] if any(waits[1:]) else [])]
            for row, wait in zip(rows, waits, strict=True)
        ]
    )


@click.command()
@one_job
@options.as_json
@options.verbose
def show(word: str | None, job_id: str | None, name: str | None, as_json: bool) -> None:
    """Describe a job and its VMs."""
    jobs = Jobs()
    job, details = jobs.describe(select(jobs, word, job_id, name), TerminalReporter())
    if as_json:
        print_json(details)
        return
    facts = {
        **{key: details[key] for key in ("id", "name", "user", "host", "state", "definition")},
        "submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.submitted_at)),
        "time": _elapsed(job),
        "limit": _limit(job),
        "cpu time": format_duration(job.usage["cpu_seconds"]) if job.usage else None,
        "exit status": job.exit_status,
        "reason": job.reason.partition("\n")[0] or None,
        "directory": details["directory"],
    }
    print_table([(f"{key}:", value) for key, value in facts.items() if value is not None])
    click.echo()
    columns = ("name", "template", "host", "state", "cpus")
    rows = [
        [*(vm[key] for key in columns), format_size(vm["memory"]) if vm["memory"] else None]
        for vm in details["vms"]
    ]
    print_table([[*map(str.upper, columns), "MEMORY"], *rows])


@click.command()
@one_job
@click.option(
    "--timeout",
    metavar="SECONDS",
    callback=options.parsed(parse_timeout),
    help="Give up after this long, with status 124. The job goes on.",
)
@options.as_json
@options.verbose
def wait(
    word: str | None, job_id: str | None, name: str | None, timeout: float | None, as_json: bool
) -> int:
    """Wait for a job to end, and exit with its status."""
    jobs = Jobs()
    return await_end(jobs, select(jobs, word, job_id, name), timeout, as_json)


def await_end(jobs: Jobs, job: Job, timeout: float | None = None, as_json: bool = False) -> int:
    try:
        job = jobs.wait(job, timeout)
    except TimeoutError:
        say(f"job {job.label} has not ended after {timeout:g} s.")
        return 124
    if as_json:
        print_json(summary(job))
    elif job.reason:
        say(job.epitaph)
    return job.exit_status or 0


@click.command()
@click.argument("words", nargs=-1, metavar="[JOB]...", shell_complete=options.complete_job)
@options.selection
@click.option(
    "--force", is_flag=True, help="Release a stale job whose host cannot say that it is gone."
)
@options.verbose
def cancel(words: tuple[str, ...], job_id: str | None, name: str | None, force: bool) -> None:
    """End jobs, and return when all that they held is released."""
    jobs, reporter = Jobs(), TerminalReporter()
    chosen = [select(jobs, word, job_id, name) for word in words or [None]]
    for job in chosen:
        if job.state.ended:
            say(f"job {job.label} had already ended.")
    reporter.progress("waiting for the end of the job")
    try:
        jobs.cancel([job for job in chosen if not job.state.ended], force)
    finally:
        reporter.progress(None)
