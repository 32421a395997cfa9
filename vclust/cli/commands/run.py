"""`run`."""

from typing import TYPE_CHECKING, Any

import click

from ...client.run.execution import with_caller
from ...guest.command import Command
from ...jobs.record import Job
from ...jobs.vm_sets import chosen_ranks
from ...model.definition import parse_parts
from ...model.errors import UsageError
from .. import options
from ..foreground import explain, run_attached, terminal_size
from ..job_selection import chosen_job
from ..options import surroundings, targets_option
from ..output.messages import TerminalReporter, say
from ..output.streams import Labelled, Plain
from ..parsing import ForScheduler

if TYPE_CHECKING:
    from ...model.request import Request


@click.command(
    cls=ForScheduler,
    options_metavar="[OPTIONS] -- COMMAND...",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1)
@targets_option
@click.option("-b", "folded", is_flag=True, help="Show equal outputs once, when all have ended.")
@click.option("--pty", is_flag=True, help="Give the command a terminal; one VM only.")
@surroundings
@options.timeout("End the command after this long, with status 124.")
@options.selection
@click.option(
    "--new",
    metavar="DEFINITION",
    help="In a new cluster, made as the options below say.",
    shell_complete=options.complete_template,
)
@options.allocation
def run(
    words: tuple[str, ...],
    command: list[str],
    targets: tuple[str, ...],
    folded: bool,
    pty: bool,
    env: tuple[tuple[str, str], ...],
    cwd: str | None,
    user: str | None,
    timeout: float | None,
    new: str | None,
    **rest: Any,
) -> int:
    """Run COMMAND in every VM of a job.

    With one VM, input, output, signals and the exit status pass through unchanged. With several,
    each line gets its VM's name, and the exit status is the highest.
    """
    if not (words or command):
        raise UsageError("say what to run, after --.", "For example: vclust run -- uname -a")
    argv = [*words, *command]
    spec = with_caller(
        Command(argv, dict(env), cwd, user, timeout, terminal_size() if pty else None)
    )
    job_id, name = options.job_choice()
    if new is not None:
        if job_id is not None:
            raise UsageError(
                "--new makes a job, and -j chooses one that exists.", "Give one of them."
            )
        return _run_in_new(options.make_request(new, name, rest), targets, spec, folded)
    for param in run.params:
        if param.name in options.given(rest):
            raise UsageError(f"{param.opts[-1]} describes a new cluster, so it needs --new.")
    jobs, job = chosen_job()
    ranks = _ranks(targets, job.vm_count, spec, folded)
    return _run(jobs.await_ready(job, TerminalReporter()), ranks, spec, folded, None)


def _ranks(targets: tuple[str, ...], vm_count: int, spec: Command, folded: bool) -> list[int]:
    ranks = chosen_ranks(targets, vm_count)
    if spec.terminal and len(ranks) > 1:
        raise UsageError(
            f"--pty needs one VM, not {len(ranks)}.", "Choose it with -w, as in -w vm0."
        )
    if spec.terminal and folded:
        raise UsageError("--pty shows output as it comes, and -b at the end.", "Give one of them.")
    return ranks


def _run_in_new(request: "Request", targets: tuple[str, ...], spec: Command, folded: bool) -> int:
    from ...client.allocation.attached import allocate
    from ...model.lifecycle import finished

    ranks = _ranks(targets, sum(n for _, n in parse_parts(request.definition)), spec, folded)
    status = 0
    with allocate(request, TerminalReporter()) as launcher:
        if launcher.await_ready():
            status = _run(launcher.job, ranks, spec, folded, launcher.grace)
            launcher.on_end(finished(status))
    if launcher.job.reason:
        say(launcher.job.end_message)
    return status or launcher.job.exit_status or 0


def _run(job: Job, ranks: list[int], spec: Command, folded: bool, timeout: float | None) -> int:
    output = Plain() if len(ranks) == 1 else Labelled()
    if folded:
        from ..output.grouped import Folded

        output = Folded()
    results = run_attached(job, ranks, spec, output, timeout)
    explain(results)
    return max(result.status for result in results.values())
