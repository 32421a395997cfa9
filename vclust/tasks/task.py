"""One task as the queue and a log's reader hold it. There may be a million."""

from collections.abc import Iterable, Mapping

from ..guest.command import CANCELLED, EXITED, Result
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.task import UNFINISHED, Choice, Options, TaskState, Words, name_of, output_files
from ..model.text import quoted
from ..protocol.task_calls import TaskInfo

# Ranks, each with the slots that a task has there. It starts in the first.
Shares = tuple[tuple[int, int], ...]


class Task:
    __slots__ = (
        "attempts",
        "ended_at",
        "failures",
        "id",
        "is_cancelled",
        "log",
        "losses",
        "options",
        "result",
        "shares",
        "started_at",
        "state",
        "submitted_at",
        "taken_at",
        "words",
    )

    def __init__(self, task_id: int, words: Words, options: Options, log: str, at: float) -> None:
        self.id = task_id
        self.words = words
        self.options = options
        self.log = log
        self.submitted_at = at
        self.taken_at: float | None = None  # by the job that a log's reader asks about
        self.attempts = 0
        self.renew()

    def renew(self) -> None:
        """Make the task pending again, with all its retries."""
        self.failures = self.losses = 0
        self.is_cancelled = False
        self.requeue()

    def requeue(self) -> None:
        self.state = TaskState.PENDING
        self.shares: Shares = ()
        self.started_at: float | None = None
        self.ended_at: float | None = None
        self.result: Result | None = None

    def start(self, shares: Shares, at: float) -> None:
        self.state, self.shares, self.started_at = TaskState.RUNNING, shares, at
        self.attempts += 1

    def end(self, result: Result, at: float | None) -> None:
        self.state, self.result, self.ended_at = state_after(result), result, at

    @property
    def has_ended(self) -> bool:
        return self.state not in UNFINISHED

    @property
    def name(self) -> str:
        return name_of(self.words, self.options)

    def describe(self) -> TaskInfo:
        options, command = self.options, self.options.command
        stdout, stderr = output_files(options, outputs_of(self.log), self.id, self.name)
        return TaskInfo(
            id=self.id,
            name=self.name,
            state=self.state,
            command=self.words,
            **(self.result._asdict() if self.result else {}),
            vms=[vm_name(rank) for rank, _ in self.shares],
            attempts=self.attempts,
            submitted_at=self.submitted_at,
            started_at=self.started_at,
            ended_at=self.ended_at,
            cores=command.cores,
            priority=options.priority,
            retries=options.retries,
            timeout=command.timeout,
            mpi=bool(options.mpirun),
            pty=bool(command.terminal),
            cwd=command.cwd,
            stdout=stdout,
            stderr=stderr,
            log=self.log,
        )


def state_after(result: Result) -> TaskState:
    if result.outcome == EXITED and not result.status:
        return TaskState.SUCCEEDED
    return TaskState.CANCELLED if result.outcome == CANCELLED else TaskState.FAILED


def tally(tasks: Iterable[Task]) -> dict[str, int]:
    counts: dict[str, int] = dict.fromkeys(TaskState, 0)
    for task in tasks:
        counts[task.state] += 1
    return counts


def outputs_of(log: str) -> str:
    return log + ".d"


def choose(tasks: Mapping[int, Task], choice: Choice) -> list[Task]:
    """The chosen tasks by id. Raise UsageError if an id, a range or a name fits no task."""
    ids: Iterable[int] = tasks
    if choice.spans is not None:
        ids = {task_id for span in choice.spans for task_id in _within(tasks, *span)}
    found = [tasks[task_id] for task_id in sorted(ids)]
    if choice.name is not None and not (found := [t for t in found if t.name == choice.name]):
        raise no_such_name(choice.name)
    return [task for task in found if task.state in choice.states] if choice.states else found


def _within(tasks: Mapping[int, Task], first: int, last: int) -> list[int]:
    candidates = range(first, last + 1) if last - first < len(tasks) else tasks
    if found := [it for it in candidates if first <= it <= last and it in tasks]:
        return found
    raise no_such_ids(first, last)


def no_such_ids(first: int, last: int) -> UsageError:
    span = first if first == last else f"in {first}-{last}"
    return UsageError(f"there is no task {span}.", "See: vclust task list")


def no_such_name(name: str) -> UsageError:
    return UsageError(f"no task is named {quoted(name)}.", "See: vclust task list")
