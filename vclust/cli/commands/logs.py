"""`logs`."""

import sys
from pathlib import Path

import click

from ...client.job_logs import JobLogs
from ...client.jobs import Jobs
from ...jobs.record import Job
from ...jobs.vm_sets import parse_targets
from ...model.errors import UsageError
from ..job_selection import chosen_job, one_job
from ..output.log_files import print_bytes


def _check_output(jobs: Jobs, job: Job) -> None:
    files = jobs.output_files(job)
    if not files and not job.started_at:
        raise UsageError(f"job {job.label} has not started, so it has no output.")
    if not files:
        raise UsageError(f"job {job.label} is not a batch job, so it has no output files.")
    for path in (it for it in files if not it.exists()):
        raise UsageError(f"the job's output file {path} is not there any more.")


@click.command()
@one_job
@click.option("-w", "targets", metavar="VMS", help="Only the consoles and services of these VMs.")
@click.option("--output", "only_output", is_flag=True, help="Only a batch job's output files.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, with all services.")
def logs(word: str | None, targets: str | None, only_output: bool, follow: bool) -> None:
    """Print a job's events, its VMs' consoles, its Compose file's services, and its output."""
    if targets is not None and only_output:
        raise UsageError("-w shows consoles, and --output the output.", "Give one of them.")
    jobs, job = chosen_job(word)
    found = JobLogs(jobs, job, None if targets is None else parse_targets(targets, job), follow)
    if only_output and (job.started_at or not follow):
        _check_output(jobs, job)
    printed: dict[Path, int] = {}
    for is_last in found.rounds():
        for line in () if only_output else found.lines(is_last):
            click.echo(line)
        for path in filter(
            Path.is_file, jobs.output_files(job) if only_output else found.output_files
        ):
            printed[path] = print_bytes(path, sys.stdout, printed.get(path, 0))
