"""`alloc` and `batch`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import click

from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.request import DEFAULT_RESTARTS
from ...model.units import parse_time_limit
from .. import options
from ..definitions import definition_of
from ..output.failures import say_end
from ..output.messages import TerminalReporter
from ..parsing import ForScheduler

_USAGE = "[OPTIONS] DEFINITION [-- COMMAND...]"


def _time(name: str, summary: str) -> Callable[[options.F], options.F]:
    parse = options.parsed(lambda text: parse_time_limit(text) or 0)
    return click.option(name, metavar="TIME", callback=parse, help=summary)


def _print_id(job_id: str) -> None:
    with os_errors_as(VclustError, f"job {job_id} runs, but its id cannot be printed"):
        os.write(1, f"{job_id}\n".encode())


@click.command(cls=ForScheduler, options_metavar=_USAGE)
@click.argument("words", nargs=-1, shell_complete=options.complete_template)
@click.option(
    "-d", "--detach", is_flag=True, help="Print the job's id once it is ready, and return."
)
@click.option(
    "-E",
    "--host-script",
    "--alloc-script",
    metavar="FILE",
    help="Run this script on this host, in place of a COMMAND.",
)
@options.new_name
@options.restore
@options.compose
@options.allocation
def alloc(
    words: tuple[str, ...],
    command: list[str],
    detach: bool,
    host_script: str | None,
    name: str | None,
    **rest: Any,
) -> int:
    """Start a cluster, and run COMMAND or a shell on this host with the cluster as its target.

    The cluster ends with it. DEFINITION is TEMPLATE[:COUNT],... A template is an image, one of
    `template list`, tiny (a small Linux VM), hostfs (a VM with this host's system) or host (a rank
    with no VM). With --image, DEFINITION may be a count, and is 1 if left out. Under a scheduler,
    any other option is passed on to it.

    With -f, each service is a VM. The cluster is ready when they are healthy, and their ports are
    forwarded to this host.
    """
    request = options.make_request(definition_of("alloc", words, rest), name, rest)
    reporter = TerminalReporter()
    if detach:
        from ...client.allocation.detached import allocate_detached

        if command or host_script is not None:
            raise UsageError(
                "--detach takes no command.", "Run one in the background with `batch`."
            )
        _print_id(allocate_detached(request, reporter).id)
        return 0
    from ...client.allocation.attached import allocate

    with ExitStack() as stack:
        if host_script is not None:
            from ...client.allocation.batch_scripts import command_for

            if command:
                raise UsageError("give a COMMAND or -E FILE, not both.")
            command = stack.enter_context(command_for(host_script))
        work = command if command or not rest["exit_code_from"] else None
        launcher = stack.enter_context(allocate(request, reporter, work, True))
        launcher.released.wait()
    if (job := launcher.job).reason:
        say_end(job)
    return job.exit_status or 0


@click.command(cls=ForScheduler, options_metavar=_USAGE)
@click.argument("words", nargs=-1, shell_complete=options.complete_template)
@click.option("-E", "--host-script", metavar="FILE", help="Run this script on the host.")
@click.option(
    "-b", "--batch-script", "guest_script", metavar="FILE", help="Run this script in vm0."
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write output here; %j is the job's id, %x its name [vclust-%j.out].",
)
@click.option("-e", "--error", metavar="FILE", help="Write errors here, not with the output.")
@click.option("-W", "--wait", is_flag=True, help="Wait for its end, and exit with its status.")
@click.option(
    "--ckpt",
    metavar="DIR",
    type=click.Path(),
    help="Save the cluster here before its time limit or a preemption, and go on in a next start.",
)
@_time("--ckpt-every", "Also save this often, so that a failed node costs little.")
@_time("--ckpt-margin", "Begin to save this long before the limit [from the memory and DIR].")
@click.option(
    "--max-restarts",
    type=click.IntRange(0),
    metavar="N",
    help=f"Start again at most this often [{DEFAULT_RESTARTS}].",
)
@options.new_name
@options.restore
@options.compose
@options.allocation
def batch(
    words: tuple[str, ...],
    command: list[str],
    host_script: str | None,
    guest_script: str | None,
    output: str | None,
    error: str | None,
    wait: bool,
    name: str | None,
    **rest: Any,
) -> int:
    """Start a cluster in the background, and print the job's id.

    The job ends when COMMAND, which runs on this host, and the scripts have. With none, it runs
    until it is cancelled, reaches its time limit, its last VM powers off, or all the services of
    -f have ended; their logs are then its output. Under a scheduler,
    any other option is passed on to it, and so are the scripts' #SBATCH lines. Grid Engine and PBS
    take --queue, --pe, --account, --hold, and qsub's own options within --native.

    With --ckpt a job outlasts its time limit. Each TIME is written as for -t. `batch -r DIR` goes
    on with a job that has been saved and not requeued.
    """
    from ...client.allocation.batch_scripts import Batch
    from ...client.allocation.detached import submit

    request = options.make_request(definition_of("batch", words, rest), name, rest)
    work = Batch(command, host_script, guest_script, output, error)
    job = submit(request, work, TerminalReporter())
    _print_id(job.id)
    if not wait:
        return 0
    from ...client.jobs import Jobs
    from .jobs import await_end

    return await_end(Jobs(), job)
