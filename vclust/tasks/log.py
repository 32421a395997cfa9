"""A task log's lines, and how they are read back. doc/reference/formats.md has the format."""

import json
import os
import stat
from collections.abc import Iterable
from typing import Any, BinaryIO, Generic, TypeVar

from ..guest.command import CANCELLED, EXITED, NOT_STARTED, Result
from ..guest.wire import ProtocolError, to_json
from ..jobs.record import Job
from ..model.errors import UsageError, os_errors_as
from ..model.tasks.task import MAX_ID, Options, TaskState, Words, check_number, check_words
from ..system.records import check_format
from .store import TaskStore
from .task import Shares, Task

FORMAT = 1
_BEGINNING = b'{"event":"open"'
_BLOCK = 4096  # of zeros, which is all that a crash can leave of a first line
_MAX_LINE = 128 << 20
Store = TypeVar("Store", dict[int, Task], TaskStore)


def line(event: str, **fields: Any) -> str:
    return to_json({"event": event, **fields}) + "\n"


def opening(job: Job, at: float, is_restored: bool = False) -> str:
    holder = {"job": f"{job.backend}:{job.id}", "cluster": job.cluster}
    return line("open", format=FORMAT, **holder, at=at, **{"restored": True} if is_restored else {})


def options_line(options: Options, at: float) -> str:
    """The line for a submission's options, without the caller's environment and its secrets."""
    fields = options.to_json()
    del fields["caller_env"]
    return line("options", at=at, **fields)


def submission(task: Task) -> str:
    index = "" if task.index is None else f',"index":{task.index}'
    return f'{{"event":"submit","id":{task.id},"command":{to_json(task.words)}{index}}}\n'


def starting(task_id: int, shares: Shares, at: float) -> str:
    slots = ",".join(f"[{rank},{cores}]" for rank, cores in shares)
    return f'{{"event":"start","id":{task_id},"slots":[{slots}],"at":{at:.6f}}}\n'


def ending(event: str, task_id: int, result: Result, started_at: float | None, at: float) -> str:
    """The line for an end. The event `result` is final; after an `attempt` it waits again."""
    return line(event, id=task_id, **result._asdict(), started_at=started_at, at=at)


def cut_short(task: Task) -> Result:
    if task.state is TaskState.RUNNING:
        return Result.lost("its job ended while it ran")
    return Result(NOT_STARTED, 125, "its job ended first")


class History(Generic[Store]):
    """What a log holds; with a `cluster`, what it held when that had done with it."""

    def __init__(self, path: str, tasks: Store, cluster: str | None = None) -> None:
        self.path = path
        self._cluster = cluster
        self._is_past = self.has_met = False
        self.tasks: Store = tasks
        self._is_settled = True
        self._is_saved = False  # a checkpoint has its unfinished tasks
        self.size = 0  # of all that is whole
        self.lacks_newline = False
        self.holder: tuple[str, str] | None = None  # the job and cluster that have not closed it
        self._options: tuple[Options, float] | None = None

    def take(self, file: BinaryIO) -> "History[Store]":
        """Read a log. A crash can tear its last line, or leave zeros; no other may be damaged."""
        torn, has_begun = 0, False
        lines = iter(lambda: file.readline(_MAX_LINE if has_begun else _BLOCK + 1), b"")
        for number, raw in enumerate(lines, 1):
            if not has_begun and file.tell() > _BLOCK:
                raise UsageError(self._foreign())
            text = raw.strip(b"\0 \t\r\n")
            if text and torn:
                raise UsageError(self._damage(torn))
            try:
                record = json.loads(text) if text else None
            except (ValueError, RecursionError):
                is_ours = has_begun or _BEGINNING.startswith(text[: len(_BEGINNING)])
                if not is_ours:
                    raise UsageError(self._foreign()) from None
                torn = number
            if self._is_past:
                break
            if text and not torn:
                if not has_begun and not (isinstance(record, dict) and "format" in record):
                    raise UsageError(self._foreign())
                self._try(record, number, has_begun)
                has_begun, self.size, self.lacks_newline = True, file.tell(), raw[-1:] != b"\n"
        return self

    def settle(self) -> None:
        """End the tasks that the log's last job has left unfinished, unless it has saved them."""
        if self._is_saved:
            return
        self.holder = None
        for task in () if self._is_settled else self.tasks.values():
            if not task.has_ended:
                task.end(cut_short(task), None)
                self.tasks[task.id] = task
        self._is_settled = True

    def give_up_saved(self) -> None:
        """For a job that takes the log without the checkpoint."""
        self._is_saved = False
        self.settle()

    def _foreign(self) -> str:
        return f"{self.path} is not a task log. Choose another file."

    def _damage(self, number: int) -> str:
        return f"line {number} of the task log {self.path} is damaged. Mend or delete that line."

    def _try(self, record: Any, number: int, has_begun: bool) -> None:
        try:
            if not has_begun and record["event"] != "open":
                raise ValueError
            self._apply(record)
        except (KeyError, TypeError, ValueError, OverflowError, ProtocolError, UsageError):
            raise UsageError(self._damage(number) if has_begun else self._foreign()) from None

    def _apply(self, record: dict[str, Any]) -> None:
        event = record["event"]
        if event == "open":
            check_format(self.path, record["format"], FORMAT)
            is_ours = record["cluster"] == self._cluster
            self._is_past, self.has_met = self.has_met and not is_ours, self.has_met or is_ours
            if not self._is_past:
                self._is_saved = False
                if not record.get("restored"):
                    self.settle()
                self.holder = str(record["job"]), str(record["cluster"])
        elif event == "save":
            self.holder, self._is_saved = None, True
        elif event == "close":
            self.settle()
        elif event == "options":
            self._options = Options.from_json(record), _moment(record["at"])
            self._options[0].check()
        elif event == "submit":
            self._submit(record["id"], record["command"], record.get("index"))
        elif event == "keep":
            at = _moment(record["at"])
            for kept in filter(None, map(self._find, record["ids"] if self.has_met else ())):
                kept.taken_at = at
                self.tasks[kept.id] = kept
        elif event not in ("start", "attempt", "retry", "result"):
            raise ValueError
        elif task := self._find(record["id"]):  # else its submission has been deleted
            _change(task, event, record)
            self.tasks[task.id], self._is_settled = task, False

    def _find(self, task_id: object) -> Task | None:
        if type(task_id) is not int or not 0 <= task_id < MAX_ID:
            raise ValueError
        return self.tasks.get(task_id)

    def _submit(self, task_id: int, words: Words, index: int | None) -> None:
        check_words(words)
        check_number("an index", 0 if index is None else index, 0, MAX_ID - 1)
        if not self._options or type(task_id) is not int or not 0 < task_id < MAX_ID:
            raise ValueError
        task = Task(task_id, words, self._options[0], self.path, self._options[1], index)
        if earlier := self.tasks.get(task_id):
            task.attempts = earlier.attempts
        task.taken_at = task.submitted_at if self.has_met else None
        self.tasks[task_id], self._is_settled = task, False


def read_history(path: str, cluster: str | None = None) -> History[TaskStore]:
    with os_errors_as(UsageError, f"cannot read the task log {path}"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"the task log {path} must be a plain file.")
        with open(path, "rb") as file:
            return History(path, TaskStore(), cluster).take(file)


def _moment(value: Any) -> float:
    if not 0 <= float(value) < 1e11:
        raise ValueError
    return float(value)


def _change(task: Task, event: str, record: dict[str, Any]) -> None:
    if event == "start":
        slots: Iterable[list[int]] = record["slots"]
        task.start(tuple((int(rank), int(cores)) for rank, cores in slots), _moment(record["at"]))
    elif event == "attempt":
        task.requeue()
    elif event == "retry":
        task.renew()
    else:
        is_cancelled = record["outcome"] == CANCELLED  # which a guest may not say
        result = Result.from_json(record | {"outcome": EXITED} if is_cancelled else record)
        task.started_at = None if record["started_at"] is None else _moment(record["started_at"])
        task.end(result._replace(outcome=record["outcome"]), _moment(record["at"]))
