"""`task`."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain, islice
from typing import Any

import click

from ....client.jobs import Jobs
from ....client.tasks.logs import Logs
from ....client.tasks.submission import log_path
from ....jobs.vm_sets import fold
from ....model.definition import rank_of
from ....model.errors import UsageError
from ....model.tasks.ids import Choice, fold_ids, parse_ids
from ....model.tasks.task import MAX_TASKS, TaskState
from ....model.text import quoted
from ....model.units import format_bytes, format_duration
from ....protocol.task_calls import TaskInfo
from ... import options
from ...output.log_files import print_bytes
from ...output.messages import say
from ...output.tables import (
    AT_ONCE,
    format_moment,
    print_facts,
    print_json,
    print_json_list,
    print_table,
)
from .submit import await_tasks, open_tasks, submit

_from_log = click.option("--log", metavar="FILE", help="Read this log, in place of a job.")


def _choosing(*states: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns IDS, --name and a flag for each of the states into `choice`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(ids: tuple[str, ...], task_name: str | None, **rest: Any) -> Any:
            spans = [span for text in ids for span in parse_ids(text)] or None
            chosen = tuple(state for state in states if rest.pop(state))
            return function(Choice(spans, task_name, chosen), **rest)

        return options.group(
            click.argument("ids", nargs=-1),
            click.option("--name", "task_name", metavar="NAME", help="Only those with this name."),
            *(click.option(f"--{it}", is_flag=True, help=f"Only {it} tasks.") for it in states),
            options.selection,
        )(call)

    return decorate


def _describe(choice: Choice, log: str | None) -> Iterator[TaskInfo]:
    if log is None:
        return open_tasks().describe(choice)
    if options.job_choice() != (None, None):
        raise UsageError("--log reads a file, and -j or -J asks a job.", "Give one of them.")
    return Logs.of_file(Jobs(), log_path(log)).describe(choice)


def _line(task: TaskInfo) -> str:
    return task.command if isinstance(task.command, str) else shlex.join(task.command)


def _result(task: TaskInfo) -> str | None:
    if task.outcome == "signalled" and task.status:
        return f"signal {task.status - 128}"
    return f"status {task.status}" if task.outcome == "exited" else task.outcome


def _reason(task: TaskInfo) -> str | None:
    """Unless the result says it all."""
    return None if task.outcome == "cancelled" else task.reason or None


def _vms(task: TaskInfo) -> str | None:
    return fold([rank_of(vm) for vm in task.vms]) if task.vms else None


def _elapsed(task: TaskInfo) -> str | None:
    end = time.time() if task.state == TaskState.RUNNING else task.ended_at
    return format_duration(end - task.started_at) if end and task.started_at else None


@click.group(no_args_is_help=False)
def task() -> None:
    """A queue of commands inside a job. IDS are written as 7, 1-100 or 1-5,9."""


task.add_command(submit)


@task.command("list")
@_choosing(*TaskState)
@_from_log
@options.as_json
def listing(choice: Choice, log: str | None, as_json: bool) -> None:
    """List tasks, also after their job has ended."""
    found = _describe(choice, log)
    if as_json:
        print_json_list(found)
        return
    columns: dict[str, Callable[[TaskInfo], object]] = {
        "ID": lambda it: it.id,
        "INDEX": lambda it: it.index,
        "NAME": lambda it: it.name,
        "STATE": lambda it: it.state,
        "RESULT": _result,
        "VMS": _vms,
        "TIME": _elapsed,
        "COMMAND": _line,
        "REASON": _reason,
    }
    first = list(islice(found, AT_ONCE))
    if all(it.index is None for it in first):
        del columns["INDEX"]
    if len(first) < AT_ONCE and not any(map(_reason, first)):
        del columns["REASON"]
    rows = ([cell(it) for cell in columns.values()] for it in chain(first, found))
    print_table(chain([list(columns)], rows), ["COMMAND", "REASON"], ["NAME", "VMS", "TIME"])


@task.command()
@click.argument("task_id", metavar="ID", type=click.IntRange(0))
@_from_log
@options.as_json
@options.selection
def show(task_id: int, log: str | None, as_json: bool) -> None:
    """Describe a task and its result."""
    (found,) = _describe(Choice([(task_id, task_id)]), log)
    if as_json:
        print_json(found)
        return
    facts = {
        "id": found.id,
        "index": found.index,
        "name": found.name,
        "state": found.state,
        "command": _line(found),
        "result": _result(found),
        "reason": found.reason or None,
        "vms": _vms(found),
        "cores": found.cores,
        "priority": found.priority,
        "attempts": found.attempts,
        "submitted": format_moment(found.submitted_at),
        "started": format_moment(found.started_at),
        "ended": format_moment(found.ended_at),
        "time": _elapsed(found),
        "cpu time": None if found.cpu_time is None else f"{found.cpu_time:.2f} s",
        "peak memory": found.peak_memory and format_bytes(found.peak_memory),
        "stdout": found.stdout,
        "stderr": found.stderr,
        "log": found.log,
    }
    print_facts(facts)


@task.command()
@_choosing()
@options.timeout("Give up after this long, with status 124. The tasks go on.")
@options.as_json
def wait(choice: Choice, timeout: float | None, as_json: bool) -> int:
    """Wait for tasks, by default all. The status is 1 unless each has succeeded."""
    return await_tasks(open_tasks(), choice, timeout, as_json)


@task.command()
@_choosing(TaskState.PENDING, TaskState.RUNNING)
@click.option("--all", "is_all", is_flag=True, help="All that have not ended.")
def cancel(choice: Choice, is_all: bool) -> None:
    """Cancel tasks, and return when all that they have started is gone."""
    if choice == Choice() and not is_all:
        raise UsageError("say which tasks: IDS, --name, --pending, --running or --all.")
    tasks = open_tasks()
    tasks.await_cancelled(ids := tasks.cancel(choice))
    say(f"cancelled {fold_ids(ids, 10)}." if ids else "none of those is pending or running.")


@task.command()
@_choosing(TaskState.FAILED, TaskState.CANCELLED)
def retry(choice: Choice) -> None:
    """Queue failed or cancelled tasks again, and print their ids."""
    if choice == Choice():
        raise UsageError("say which tasks: IDS, --name, --failed or --cancelled.")
    if ids := open_tasks().retry(choice):
        click.echo(fold_ids(ids))
    elif choice.states:
        say(f"there is no such {' or '.join(choice.states)} task.")
    else:
        raise UsageError(
            "none of those has failed or was cancelled.", "A success is never run again."
        )


@task.command()
@click.argument("count", required=False, metavar="[N|none]")
@options.as_json
@options.selection
def limit(count: str | None, as_json: bool) -> None:
    """Run at most N tasks at once, or print the limit. 0 pauses the queue; running tasks go on."""
    is_number = bool(count and count.isascii() and count.isdigit() and len(count) < 8)
    if count not in (None, "none") and not is_number:
        raise UsageError(
            f"{quoted(str(count))} is not a limit.", f"Write 0 to {MAX_TASKS}, or none."
        )
    found = open_tasks().limit(count is not None, int(str(count)) if is_number else None)
    if as_json:
        print_json({"limit": found.limit, "slots": found.slots})
    elif count is None:
        click.echo("none" if found.limit is None else found.limit)


@task.command()
@_choosing(TaskState.FAILED, TaskState.SUCCEEDED)
@click.option("--stderr", "only_errors", is_flag=True, help="Only their errors, on stdout.")
@_from_log
def output(choice: Choice, only_errors: bool, log: str | None) -> None:
    """Print what tasks have written so far, in the order of their ids, each stream to its own."""
    seen = set()  # tasks may share a file
    for found in _describe(choice, log):
        files = [(found.stdout, sys.stdout), (found.stderr, sys.stderr)]
        for path, stream in [(found.stderr, sys.stdout)] if only_errors else files:
            if found.attempts and path and path not in seen:
                if not path.startswith(f"{found.log}.d/{found.id}."):
                    seen.add(path)
                print_bytes(path, stream)
