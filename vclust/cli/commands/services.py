"""`service` and `attach`."""

import shlex
import sys
import time
from typing import Any

import click

from ...client.services import SETTLE_SECONDS, Services
from ...guest.command import ATTACH, Command
from ...jobs.record import Job
from ...jobs.vm_sets import chosen_ranks, fold
from ...model.definition import rank_of, vm_name
from ...model.errors import UsageError, nearest
from ...model.service import parse_signal
from ...model.tasks.ids import Choice
from ...model.tasks.task import TaskState, command_of
from ...model.text import quoted
from ...model.units import format_duration, parse_timeout
from ...protocol.calls import Service, ServiceInfo
from .. import options
from ..foreground import join, join_terminal
from ..job_selection import chosen_job
from ..options import surroundings, targets_option
from ..output.log_files import print_bytes, print_text
from ..output.messages import TerminalReporter, say
from ..output.tables import print_json, print_table

_tagged = click.option(
    "--tag", "tags", metavar="TAG", multiple=True, help="Only those with this tag. May be repeated."
)


def _open(targets: tuple[str, ...]) -> tuple[Services, list[int]]:
    jobs, job = chosen_job()
    return Services(jobs, job, TerminalReporter()), chosen_ranks(targets, job)


def _seconds(text: str) -> float:
    return 0 if text == "0" else parse_timeout(text)


def _unknown(name: str, services: Services, ranks: list[int]) -> UsageError:
    known = {it.name for it in services.describe(ranks)} if not services.job.state.ended else ()
    advice = f" {nearest(name, known)}" if known else ""
    return UsageError(f"there is no service {quoted(name)} in {fold(ranks)}.{advice}")


@click.group(no_args_is_help=False)
def service() -> None:
    """Named commands that run in VMs until they are stopped."""


@service.command(options_metavar="[OPTIONS]")
@click.argument("service_name", metavar="NAME")
@click.argument("words", nargs=-1, metavar="-- COMMAND...")
@targets_option
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Tag it. May be repeated.")
@surroundings
@click.option("--init", metavar="LINE", default="", help="Run this first, in the same shell.")
@click.option("--core-dumps", is_flag=True, help="Let it dump core.")
@click.option("--pty", is_flag=True, help="Give it a terminal, for `vclust attach`.")
@click.option(
    "--settle",
    metavar="SECONDS",
    default=f"{SETTLE_SECONDS:g}",
    callback=options.parsed(_seconds),
    help=f"How long it must run to count as started [{SETTLE_SECONDS:g}].",
)
@options.as_json
@options.selection
def start(
    service_name: str,
    words: tuple[str, ...],
    tags: tuple[str, ...],
    init: str,
    core_dumps: bool,
    settle: float,
    as_json: bool,
    targets: tuple[str, ...],
    **given: Any,
) -> None:
    """Start COMMAND in every VM, or those named. If it ends at once, its errors are shown.

    \b
      vclust service start web -w vm0 --tag front -- httpd -f -p 8080
    """
    if not words:
        raise UsageError(
            "give a name, and after -- what to run: vclust service start web -- httpd -f"
        )
    command = command_of(words, given)
    services, ranks = _open(targets)
    started = services.start(
        Service(service_name, command, tags, init, core_dumps, settle), ranks, not targets
    )
    if as_json:
        print_json(started)


def _row(it: ServiceInfo) -> list[object]:
    seconds = (it.ended_at or time.time()) - it.started_at
    status = it.outcome if it.outcome == "lost" else it.status
    tags, command = ",".join(it.tags) or None, shlex.join(it.command)
    state = f"{it.state} ({it.health})" if it.health else it.state
    return [it.name, it.vm, state, status, format_duration(seconds), tags, command]


@service.command("list")
@click.argument("names", nargs=-1)
@targets_option
@_tagged
@options.as_json
@options.selection
def listing(
    names: tuple[str, ...], tags: tuple[str, ...], as_json: bool, targets: tuple[str, ...]
) -> None:
    """List services, also those that have ended."""
    services, ranks = _open(targets)
    found = services.describe(ranks, names, tags)
    if as_json:
        print_json(found)
    else:
        head = ["NAME", "VM", "STATE", "STATUS", "TIME", "TAGS", "COMMAND"]
        print_table([head, *map(_row, found)], ["TAGS", "COMMAND"], ["TAGS", "TIME", "COMMAND"])


@service.command()
@click.argument("service_name", metavar="NAME")
@targets_option
@options.selection
def logs(service_name: str, targets: tuple[str, ...]) -> None:
    """Print a service's output and errors, also after its job. `vclust attach` follows them."""
    services, ranks = _open(targets)
    files = {rank: found for rank in ranks if (found := [*services.log_files(service_name, rank)])}
    if not files:
        raise _unknown(service_name, services, ranks)
    for rank, paths in files.items():
        if len(files) > 1 or sys.stdout.isatty():
            print_text(paths, f"{vm_name(rank)}: " if len(files) > 1 else "")
            continue
        for path in paths:
            print_bytes(path, sys.stdout)


@service.command()
@click.argument("names", nargs=-1)
@targets_option
@_tagged
@click.option("--all", "is_all", is_flag=True, help="Every service.")
@click.option(
    "-s",
    "--signal",
    "number",
    metavar="SIGNAL",
    callback=options.parsed(parse_signal),
    help="Send this first [TERM, or its stop_signal].",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    callback=options.parsed(_seconds),
    help="Send KILL after this long [grace-period, or its stop_grace_period].",
)
@options.as_json
@options.selection
def stop(
    names: tuple[str, ...],
    tags: tuple[str, ...],
    is_all: bool,
    number: int | None,
    timeout: float | None,
    as_json: bool,
    targets: tuple[str, ...],
) -> None:
    """Stop services, all at once, and return when all that they have started is gone."""
    if not (names or tags or is_all or targets):
        raise UsageError("say which services: NAMES, --tag, -w or --all.")
    services, ranks = _open(targets)
    known = {it.name for it in services.describe(ranks, names)} if names else set()
    if missing := next((name for name in names if name not in known), None):
        raise _unknown(missing, services, ranks)
    stopped = services.stop(ranks, names, tags, number or 0, timeout)
    if as_json:
        print_json(stopped)
    elif not stopped:
        say("there is no such service.")


@click.command()
@click.argument("word", metavar="SERVICE|TASK")
@targets_option
@options.selection
def attach(word: str, targets: tuple[str, ...]) -> int:
    """Join a service by its name, or a task by its id. Its latest output comes first.

    With a terminal of its own (--pty) it takes your typing, and Ctrl-] leaves it. Without, Ctrl-C
    does. It goes on either way. If it ends meanwhile, its status is this command's.
    """
    kind = "task" if word.isascii() and word.isdigit() and len(word) < 10 else "service"
    word = str(int(word)) if kind == "task" else word
    if kind == "task":
        job, vm, has_terminal = _running_task(int(word))
    else:
        job, vm, has_terminal = _running_service(word, *_open(targets))
    if has_terminal:
        return join_terminal(job, rank_of(vm), [ATTACH, kind, word], f"{kind} {word} in {vm}")
    return join(job, rank_of(vm), Command([ATTACH, kind, word], {}, has_input=False))


def _running_task(task_id: int) -> tuple[Job, str, bool]:
    from .task.submit import open_tasks

    tasks, choice = open_tasks(), Choice([(task_id, task_id)])
    tasks.wait(choice, None, [TaskState.PENDING])
    (found,) = tasks.describe(choice)
    tasks.close()
    if found.state != TaskState.RUNNING:
        raise UsageError(f"task {task_id} is not running.", f"See: vclust task output {task_id}")
    return tasks.job, found.vms[0], found.pty


def _running_service(word: str, services: Services, ranks: list[int]) -> tuple[Job, str, bool]:
    if not (found := services.describe(ranks, [word])):
        raise _unknown(word, services, ranks)
    if not (running := [it for it in found if it.state == "running"]):
        raise UsageError(f"service {word} has ended.", f"See: vclust service logs {word}")
    if len(running) > 1:
        vms = fold([rank_of(it.vm) for it in running])
        raise UsageError(f"service {word} runs in {vms}.", "Choose one with -w.")
    return services.job, running[0].vm, running[0].pty
