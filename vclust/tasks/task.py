"""One task as the queue and a log's reader hold it. There may be a million."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from ..guest.command import CANCELLED, EXITED, Result
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.tasks.ids import Choice
from ..model.tasks.task import MAX_ID, UNFINISHED, Options, TaskState, Words, name_of, output_files
from ..model.text import quoted
from ..protocol.task_calls import TaskInfo

# Ranks, each with the slots that a task has there. It starts in the first.
Shares = tuple[tuple[int, int], ...]


class Task(Struct, eq=False, gc=False):
    id: int
    words: Words
    options: Options
    log: str
    submitted_at: float
    index: int | None = None  # in its array
    taken_at: float | None = None  # by the job that a log's reader asks about
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    is_cancelled: bool = False
    state: TaskState = TaskState.PENDING
    shares: Shares = ()
    started_at: float | None = None
    ended_at: float | None = None
    result: Result | None = None

    def renew(self) -> None:
        """Make the task pending again, with all its retries."""
        self.failures = self.losses = 0
        self.is_cancelled = False
        self.requeue()

    def requeue(self) -> None:
        self.state, self.shares = TaskState.PENDING, ()
        self.started_at = self.ended_at = self.result = None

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
        stdout, stderr = output_files(options, outputs_of(self.log), self.id, self.name, self.index)
        return TaskInfo(
            id=self.id,
            index=self.index,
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


def choose(between: Callable[[int, int], Iterator[Task]], choice: Choice) -> Iterator[Task]:
    """The chosen tasks by id, from a function that gives those from one id to another.

    Raise UsageError at once if an id, a range or a name fits no task.
    """

    def named() -> Iterator[Task]:
        done = -1  # spans may overlap
        for first, last in [(0, MAX_ID)] if choice.spans is None else sorted(choice.spans):
            found = between(max(first, done + 1), last)
            yield from (it for it in found if choice.name is None or choice.name == it.name)
            done = max(done, last)

    for first, last in choice.spans or ():
        if not any(between(first, last)):
            span = first if first == last else f"in {first}-{last}"
            raise UsageError(f"there is no task {span}.", "See: vclust task list")
    if choice.name is not None and not any(named()):
        raise UsageError(f"no task is named {quoted(choice.name)}.", "See: vclust task list")
    return (it for it in named() if not choice.states or it.state in choice.states)
