"""What `task wait` and `task submit --wait` share."""

from ..api.jobs import Jobs
from ..api.tasks import Tasks, summary
from ..model.task import Choice, TaskState
from .listing import print_json
from .messages import TerminalReporter, say


def open_tasks(job_id: str | None, name: str | None) -> Tasks:
    jobs = Jobs()
    return Tasks(jobs, jobs.select(job_id, name), TerminalReporter())


def await_tasks(tasks: Tasks, choice: Choice, seconds: float | None, as_json: bool = False) -> int:
    counts = tasks.wait(choice, seconds)
    is_late = counts.pop("is_late", False)
    if as_json:
        print_json(counts)
    if is_late:
        say(f"after {seconds:g} s: {summary(counts)}.")
        return 124
    has_all_succeeded = counts[TaskState.SUCCEEDED] == sum(counts.values())
    if tasks.job.state.ended and not has_all_succeeded:
        say(tasks.job.epitaph)
    if not as_json:
        say(
            f"{summary(counts)}."
            + " See: vclust task list --failed" * bool(counts[TaskState.FAILED])
        )
    return 0 if has_all_succeeded else 1
