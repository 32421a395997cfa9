"""What `task wait` and `task submit --wait` share."""

from ....client.tasks.queue import Tasks, summary
from ....model.task import Choice, TaskState
from ...job_selection import chosen_job
from ...output.messages import TerminalReporter, say
from ...output.tables import print_json


def open_tasks() -> Tasks:
    return Tasks(*chosen_job(), TerminalReporter())


def await_tasks(tasks: Tasks, choice: Choice, seconds: float | None, as_json: bool = False) -> int:
    tally = tasks.wait(choice, seconds)
    counts = tally.counts
    if as_json:
        print_json(counts)
    if tally.is_late:
        say(f"after {seconds:g} s: {summary(counts)}.")
        return 124
    has_all_succeeded = counts[TaskState.SUCCEEDED] == sum(counts.values())
    if tasks.job.state.ended and not has_all_succeeded:
        say(tasks.job.end_message)
    if not as_json:
        advice = " See: vclust task list --failed" if counts[TaskState.FAILED] else ""
        say(f"{summary(counts)}.{advice}")
    return 0 if has_all_succeeded else 1
