"""What clients ask of a launcher's task queue. They learn only what its log has for good."""

from dataclasses import dataclass

from ..model.tasks.ids import Choice
from ..model.tasks.task import Options, Words
from .envelope import Call, Message


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskInfo:
    """A task, as `vclust task show --json` has it. Times are seconds since 1970."""

    id: int
    index: int | None = None  # in its array
    name: str
    state: str  # pending, running, succeeded, failed or cancelled
    command: str | list[str]
    outcome: str | None = None  # as a RunResult's, or cancelled; None until it has ended
    status: int | None = None
    reason: str | None = None
    cpu_time: float | None = None
    peak_memory: int | None = None
    vms: list[str]
    attempts: int
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    cores: int
    priority: int
    retries: int
    timeout: float | None
    mpi: bool
    pty: bool
    cwd: str | None
    stdout: str  # a file of the host; a default one exists only if there was output
    stderr: str | None  # None if it is merged
    log: str

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"

    def __bool__(self) -> bool:
        return self.ok


class Accepted(Message, frozen=True):
    ids: list[int]  # one for each command
    skipped: int  # how many of those had succeeded, or were under way
    log: str
    displaced: list[int]  # ended tasks of other logs, whose ids these now have
    elsewhere: int  # how many count as new only since they come from another directory


class LogHeld(Message, frozen=True):
    """Another job has not closed the log. If that has ended, submit again with it as `dead`."""

    holder: tuple[str, str]  # its id and its cluster


class SubmitTasks(Call[Accepted | LogHeld, None], frozen=True):
    commands: list[Words] | None  # None resumes all that the log holds
    options: Options
    log: str | None
    resumes: bool
    dead: str | None = None
    indexes: list[int] | None = None  # its one command is then a task for each


class RetryTasks(Call[list[int], None], frozen=True):
    choice: Choice


class CancelTasks(Call[list[int], None], frozen=True):
    choice: Choice


class TaskLimit(Message, frozen=True):
    limit: int | None
    slots: int


class LimitTasks(Call[TaskLimit, None], frozen=True):
    is_changed: bool
    limit: int | None


class ListTasks(Call[None, list[TaskInfo]], frozen=True):
    choice: Choice


class Tally(Message, frozen=True):
    """How many of the chosen tasks are in each state."""

    counts: dict[str, int]
    is_late: bool = False  # the time to wait has run out
    fault: str = ""  # why no task can start
    is_paused: bool = False


class AwaitTasks(Call[Tally, Tally], frozen=True):
    """Until none is in those states. With an empty choice, later submissions count too."""

    choice: Choice
    states: list[str]
    seconds: float | None


class WatchTasks(Call[None, list[TaskInfo]], frozen=True):
    """It never ends. Each task that a `WatchAlso` note names is described once it has ended."""


class WatchAlso(Message, frozen=True):
    ids: list[int]


TaskCalls = (
    SubmitTasks | RetryTasks | CancelTasks | LimitTasks | ListTasks | AwaitTasks | WatchTasks
)
