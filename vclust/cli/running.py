"""What `run` does once its arguments are read."""

from ..client.jobs import Jobs
from ..guest.command import Command
from ..jobs.record import Job
from ..jobs.vm_sets import chosen_ranks, is_by_number, ranks_in
from ..model.errors import UsageError
from .foreground import run_attached
from .output.messages import TerminalReporter
from .output.streams import Labelled, Plain


def run_in_job(
    job_id: str | None, name: str | None, targets: tuple[str, ...], spec: Command, folded: bool
) -> int:
    """Find the job, wait until it is ready, and run the command."""
    job = (jobs := Jobs()).select(job_id, name)
    check_early(targets, job.vm_count, spec, folded)
    return run_in_ready(jobs.await_ready(job, TerminalReporter()), targets, spec, folded, None)


def run_in_ready(
    job: Job, targets: tuple[str, ...], spec: Command, folded: bool, timeout: float | None
) -> int:
    ranks = chosen_ranks(targets, job)
    _check(len(ranks), spec, folded)
    output = Plain() if len(ranks) == 1 else Labelled()
    if folded:
        from .output.grouped import Folded

        output = Folded()
    results = run_attached(job, ranks, spec, output, timeout, is_for_all=not targets)
    return max(result.status for result in results.values())


def check_early(targets: tuple[str, ...], vm_count: int, spec: Command, folded: bool) -> None:
    """Refuse what is wrong before a wait for the job, whose VMs get their names only then."""
    if all(map(is_by_number, targets)):
        ranks = {rank for text in targets for rank in ranks_in(text, vm_count)}
        _check(len(ranks) or vm_count, spec, folded)


def _check(count: int, spec: Command, folded: bool) -> None:
    if spec.terminal and count > 1:
        raise UsageError(f"--pty needs one VM, not {count}.", "Choose it with -w, as in -w vm0.")
    if spec.terminal and folded:
        raise UsageError("--pty shows output as it comes, and -b at the end.", "Give one of them.")
