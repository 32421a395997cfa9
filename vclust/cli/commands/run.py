"""`run`."""

from typing import TYPE_CHECKING, Any

import click

from ...client.run.execution import with_caller
from ...guest.command import Command
from ...jobs.record import Job
from ...jobs.vm_sets import chosen_ranks, is_by_number, ranks_in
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

    --image implies --new, whose DEFINITION may then be a count. Without a COMMAND, it runs the
    image's ENTRYPOINT and CMD.
    """
    argv, has_image = [*words, *command], rest["image"] is not None
    if not argv and not has_image:
        raise UsageError("say what to run, after --.", "For example: vclust run -- uname -a")
    spec = with_caller(
        Command(argv, dict(env), cwd, user, timeout, terminal_size() if pty else None)
    )
    job_id, name = options.job_choice()
    if new is not None or has_image:
        if job_id is not None:
            option = "--image" if new is None else "--new"
            raise UsageError(
                f"{option} makes a job, and -j chooses one that exists.", "Give one of them."
            )
        request = options.make_request(new or "", name, rest)
        if has_image:
            request, spec = _with_image(request, spec)
        return _run_in_new(request, targets, spec, folded)
    for param in run.params:
        if param.name in options.given(rest):
            raise UsageError(f"{param.opts[-1]} describes a new cluster, so it needs --new.")
    jobs, job = chosen_job()
    _check_early(targets, job.vm_count, spec, folded)
    return _run(jobs.await_ready(job, TerminalReporter()), targets, spec, folded, None)


def _with_image(request: "Request", spec: Command) -> "tuple[Request, Command]":
    from ...client.allocation.image import with_image

    request, own = with_image(request, TerminalReporter())
    if not spec.argv and not own:
        raise UsageError("say what to run, after --: the image has no ENTRYPOINT or CMD.")
    return request, spec._replace(argv=spec.argv or [*own])


def _check_early(targets: tuple[str, ...], vm_count: int, spec: Command, folded: bool) -> None:
    """Refuse what is wrong before a wait for the job, whose VMs get their names only then."""
    if all(map(is_by_number, targets)):
        ranks = {rank for text in targets for rank in ranks_in(text, vm_count)}
        _check(len(ranks) or vm_count, spec, folded)


def _check(count: int, spec: Command, folded: bool) -> None:
    if spec.terminal and count > 1:
        raise UsageError(f"--pty needs one VM, not {count}.", "Choose it with -w, as in -w vm0.")
    if spec.terminal and folded:
        raise UsageError("--pty shows output as it comes, and -b at the end.", "Give one of them.")


def _run_in_new(request: "Request", targets: tuple[str, ...], spec: Command, folded: bool) -> int:
    from ...client.allocation.attached import allocate
    from ...model.lifecycle import finished

    _check_early(targets, sum(n for _, n in parse_parts(request.definition)), spec, folded)
    status = 0
    with allocate(request, TerminalReporter()) as launcher:
        if launcher.await_ready():
            status = _run(launcher.job, targets, spec, folded, launcher.grace)
            launcher.on_end(finished(status))
    if launcher.job.reason:
        say(launcher.job.end_message)
    return status or launcher.job.exit_status or 0


def _run(
    job: Job, targets: tuple[str, ...], spec: Command, folded: bool, timeout: float | None
) -> int:
    ranks = chosen_ranks(targets, job)
    _check(len(ranks), spec, folded)
    output = Plain() if len(ranks) == 1 else Labelled()
    if folded:
        from ..output.grouped import Folded

        output = Folded()
    results = run_attached(job, ranks, spec, output, timeout, is_for_all=not targets)
    explain(results)
    return max(result.status for result in results.values())
