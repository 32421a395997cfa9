"""What `run` does once its arguments are read."""

from ..client.jobs import Jobs
from ..client.run.execution import Execution
from ..guest.command import Command
from ..jobs.record import Job
from ..jobs.vm_sets import chosen_ranks, is_by_number, ranks_in
from ..model.errors import UsageError, VclustError
from ..system.debug_log import ignored
from .foreground import run_attached
from .output.messages import TerminalReporter, say
from .output.streams import Labelled, Plain

_NOT_FOUND = 127  # a program, its interpreter or a library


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
    _explain_tiny(job, spec, [rank for rank, it in results.items() if it.status == _NOT_FOUND])
    return max(result.status for result in results.values())


def _explain_tiny(job: Job, spec: Command, ranks: list[int]) -> None:
    """Say where to get what tiny lacks, unless the command is just an unknown name."""
    if not ranks:
        return
    from shutil import which

    if "/" not in spec.argv[0] and not which(spec.argv[0]):
        return
    question = Command(["grep", "-qsx", "ID=vclust-tiny", "/etc/os-release"], {}, caller_cwd="/")
    with ignored(VclustError):
        answers = Execution(job, ranks, question, None, lambda *_: None).wait()
        if any(answer.status == 0 for answer in answers.values()):
            say(
                "tiny has only busybox: no bash, and no shared libraries for other programs. Use "
                "the template hostfs for this host's software, or --image for a container's."
            )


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
