"""`logs`."""

import sys
from pathlib import Path

import click

from ...jobs.vm_sets import parse_targets
from ...model.definition import vm_name
from ...model.errors import UsageError
from ..job_selection import chosen_job, one_job
from ..output.log_files import print_bytes, print_text


def _print_output(path: Path, required: bool) -> None:
    if path.is_file():
        print_bytes(path, sys.stdout)
    elif required and not path.exists():
        raise UsageError(f"the job's output file {path} is not there any more.")


@click.command()
@one_job
@click.option("-w", "targets", metavar="VMS", help="Only the consoles of these VMs.")
@click.option("--output", "only_output", is_flag=True, help="Only a batch job's output files.")
def logs(word: str | None, targets: str | None, only_output: bool) -> None:
    """Print a job's events, the consoles of its VMs, and the output of a batch job."""
    if targets is not None and only_output:
        raise UsageError("-w shows consoles, and --output the output.", "Give one of them.")
    jobs, job = chosen_job(word)
    if not only_output:
        ranks = range(job.vm_count) if targets is None else parse_targets(targets, job)
        if targets is None:
            print_text([jobs.event_log(job)])
        for rank in ranks:
            alone = targets is not None and len(ranks) == 1
            print_text(jobs.console_logs(job, rank), "" if alone else f"{vm_name(rank)}: ")
    if targets is None:
        files = jobs.output_files(job)
        if only_output and not files and not job.started_at:
            raise UsageError(f"job {job.label} has not started, so it has no output.")
        if only_output and not files:
            raise UsageError(f"job {job.label} is not a batch job, so it has no output files.")
        for path in files:
            _print_output(path, only_output)
