"""`task submit`, and the wait that it shares with `task wait`."""

import os
import shlex
from typing import Any

import click

from ....client.tasks.lists import read_commands
from ....client.tasks.queue import Tasks, summary
from ....jobs.vm_sets import chosen_ranks
from ....model.errors import Cause, UsageError
from ....model.tasks.array import Array, parse_array
from ....model.tasks.ids import Choice, fold_ids, spans_of
from ....model.tasks.task import TaskState, Words, options_of
from ....model.text import quoted
from ... import options
from ...job_selection import chosen_job
from ...options import surroundings, targets_option
from ...output.failures import say_end, say_failure, say_late
from ...output.messages import TerminalReporter, say
from ...output.tables import print_json


class _Submit(click.Command):
    """Also passes `has_dashes`: whether the command came after `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["has_dashes"] = "--" in args
        return super().parse_args(ctx, args)


@click.command(
    cls=_Submit, options_metavar="[OPTIONS]", context_settings={"allow_interspersed_args": False}
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@click.option(
    "-f",
    "--from",
    "source",
    metavar="FILE",
    help="A task for each line, a shell command; - is stdin.",
)
@click.option(
    "-a",
    "--array",
    metavar="INDEXES",
    callback=options.parsed(parse_array),
    help="A task for each of 1-100, 1,5,7-9 or 0-99:10, which it gets in $VCLUST_TASK_INDEX. "
    "1-100%4 runs four at a time.",
)
@click.option("--log", metavar="FILE", help="Keep the record here, and outputs in FILE.d.")
@click.option("--resume", is_flag=True, help="Skip what has succeeded according to the log.")
@click.option("-W", "--wait", is_flag=True, help="Wait for these tasks, as `task wait` does.")
@click.option("--name", metavar="NAME", help="Name the tasks [their program's name].")
@click.option("-c", "--cores", type=int, metavar="N", help="Slots that a task takes [1].")
@click.option("--mpi", is_flag=True, help="Take them across VMs, and start it with mpirun.")
@targets_option
@click.option("-p", "--priority", type=int, metavar="N", help="Higher goes first [0].")
@options.timeout("End an attempt after this long.")
@click.option("--retries", type=int, metavar="N", help="Attempts to add after a failure [0].")
@surroundings
@click.option("-i", "--stdin", metavar="FILE", help="Read this file of the host.")
@click.option(
    "-o",
    "--stdout",
    metavar="FILE",
    help="Write this file of the host; %t is the task's id, %x its name, %a its index, "
    "%j the job's id.",
)
@click.option("-e", "--stderr", metavar="FILE", help="The same, for errors.")
@click.option("--merge", is_flag=True, help="Write errors with the output.")
@click.option("--pty", is_flag=True, help="Give each task a terminal, for `vclust attach`.")
@options.as_json
@options.selection
def submit(
    words: tuple[str, ...],
    has_dashes: bool,
    source: str | None,
    array: Array | None,
    log: str | None,
    resume: bool,
    wait: bool,
    as_json: bool,
    **asked: Any,
) -> int:
    """Queue COMMAND, or the lines of a file, and print the tasks' ids.

    With --log and --resume alone, it queues again all that has not succeeded in that log.

    \b
      vclust task submit -c 4 -- ./solve case1
      vclust task submit --from cases.txt --log sweep.jsonl --resume
      vclust task submit --array 1-100 -- sh -c './solve case$VCLUST_TASK_INDEX'
    """
    if array and not words:
        raise UsageError("--array needs one COMMAND after --, which runs for each index.")
    commands = _commands(words, source, bool(log and resume))
    if resume and log is None:
        raise UsageError("--resume needs the log of the earlier run.", "Add --log FILE.")
    if commands is None and (given := options.given(asked)):
        flag = next(param.opts[-1] for param in submit.params if param.name in given)
        raise UsageError(
            "the log's tasks keep their options.", f"To change {flag}, add --from FILE."
        )
    if _is_list(words) and not has_dashes:
        raise UsageError(f"{quoted(words[0])} is a file, and not a command.", _advice(words[0]))
    tasks = open_tasks()
    ranks = chosen_ranks(asked["targets"], tasks.job) if asked["targets"] else ()
    spec = options_of(ranks, source is not None or bool(array), options.given(asked))
    accepted = tasks.submit(commands, spec, asked["mpi"], log, resume, source, array)
    if _is_list(words) and not asked["cwd"]:  # a VM may have such a program all the same
        say(f"{quoted(words[0])} is queued, but it is no command here. {_advice(words[0])}")
    if as_json:
        print_json({"ids": accepted.ids, "skipped": accepted.skipped, "log": accepted.log})
    elif accepted.ids:
        click.echo(fold_ids(accepted.ids))
    if accepted.skipped:
        say(
            f"{len(accepted.ids) - accepted.skipped} queued; {accepted.skipped} need not run again."
        )
    return await_tasks(tasks, Choice(spans_of(accepted.ids)), None) if wait else 0


def _commands(words: tuple[str, ...], source: str | None, may_lack: bool) -> list[Words] | None:
    if words and source is not None:
        raise UsageError("give a COMMAND or --from FILE, not both.")
    if source is not None:
        return [*read_commands(source)]
    if not words and not may_lack:
        raise UsageError("say what to run: a COMMAND after --, or --from FILE.")
    return [list(words)] if words else None


def _is_list(words: tuple[str, ...]) -> bool:
    """Whether the command is only the name of a file that cannot be run so."""
    import shutil

    return len(words) == 1 and os.path.isfile(words[0]) and not shutil.which(words[0])


def _advice(file: str) -> str:
    name = shlex.quote(file)
    return f"For a task from each of its lines, write: --from {name}. As one script: -- sh {name}"


def open_tasks() -> Tasks:
    return Tasks(*chosen_job(), TerminalReporter())


def await_tasks(tasks: Tasks, choice: Choice, seconds: float | None, as_json: bool = False) -> int:
    tally = tasks.wait(choice, seconds)
    counts = tally.counts
    if as_json:
        print_json(counts)
    if tally.is_late:
        return say_late(f"after {seconds:g} s: {summary(counts)}.")
    if counts[TaskState.SUCCEEDED] == sum(counts.values()):
        if not as_json:
            say(f"{summary(counts)}.")
        return 0
    if tasks.job.state.ended:
        say_end(tasks.job)
    if not as_json:
        advice = " See: vclust task list --failed" if counts[TaskState.FAILED] else ""
        say_failure(f"{summary(counts)}.{advice}", Cause.TASK)
    return 1
