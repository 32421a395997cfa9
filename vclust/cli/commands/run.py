"""`run`."""

from typing import TYPE_CHECKING, Any

import click

from ...client.run.execution import with_caller
from ...guest.command import Command
from ...model.definition import parse_parts
from ...model.errors import UsageError
from .. import options
from ..definitions import definition_of
from ..foreground import terminal_size
from ..options import surroundings, targets_option
from ..output.failures import say_end
from ..output.messages import TerminalReporter
from ..parsing import ForScheduler
from ..running import check_early, run_in_job, run_in_ready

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
    if new is not None:  # in `--new tiny 4`, the number is no command
        counts = [word for word in words[:1] if word.isdecimal()]
        new = definition_of("run", [new, *counts], rest)
    elif command and len(words) == 1 and words[0].partition(":")[0] in ("tiny", "hostfs"):
        raise UsageError(f"{words[0]} is no command.", f"For a new cluster, write --new {words[0]}")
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
    return run_in_job(job_id, name, targets, spec, folded)


def _with_image(request: "Request", spec: Command) -> "tuple[Request, Command]":
    from ...client.allocation.image import with_image

    request, own = with_image(request, TerminalReporter())
    if not spec.argv and not own:
        raise UsageError("say what to run, after --: the image has no ENTRYPOINT or CMD.")
    return request, spec._replace(argv=spec.argv or [*own])


def _run_in_new(request: "Request", targets: tuple[str, ...], spec: Command, folded: bool) -> int:
    from ...client.allocation.attached import allocate
    from ...model.lifecycle import finished

    check_early(targets, sum(n for _, n in parse_parts(request.definition)), spec, folded)
    status = 0
    with allocate(request, TerminalReporter()) as launcher:
        if launcher.await_ready():
            status = run_in_ready(launcher.job, targets, spec, folded, launcher.grace)
            launcher.on_end(finished(status))
    if launcher.job.reason:
        say_end(launcher.job)
    return status or launcher.job.exit_status or 0
