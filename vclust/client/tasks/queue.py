"""The tasks of one job: from its queue while it runs, and from its logs afterwards."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from msgspec.structs import replace

from ...jobs import launcher_link
from ...jobs.record import Job
from ...model.errors import Busy, Unreachable, UsageError, VclustError
from ...model.measure import Measure, Unit
from ...model.report import Reporter
from ...model.tasks.array import Array
from ...model.tasks.ids import Choice, fold_ids, spans_of
from ...model.tasks.task import UNFINISHED, Options, TaskState, Words
from ...protocol import task_calls as calls
from ...protocol.blocking import Connection, Disconnected
from ...protocol.envelope import Call, Result
from ...protocol.task_calls import Accepted, Tally, TaskInfo, TaskLimit
from ..forks import reset_in_child
from ..jobs import Jobs, is_unready
from ..launcher_calls import LauncherClient
from .logs import Logs, living
from .submission import completed, log_path

RECONNECT_SECONDS = 300
_PAUSE_SECONDS = 1
_CANCEL_MARGIN = 15  # beyond the grace period
_NOTED_STATES = TaskState.FAILED, TaskState.CANCELLED, TaskState.RUNNING


class Tasks(LauncherClient):
    """A client of one job's task queue. Any thread may use it."""

    def __init__(self, jobs: Jobs, job: Job, reporter: Reporter) -> None:
        super().__init__(jobs, job, reporter)
        self._directory = jobs.directory(job)
        self._begin()
        reset_in_child(self, Tasks._begin)

    def _begin(self) -> None:
        self._link: Connection | None = None
        self._turn = threading.RLock()

    def close(self) -> None:
        with self._turn:
            if self._link:
                self._link.close()
                self._link = None

    def submit(
        self,
        commands: Sequence[Words] | None,
        options: Options,
        is_mpi: bool = False,
        log: str | None = None,
        resumes: bool = False,
        source: str | None = None,
        array: Array | None = None,
    ) -> Accepted:
        """Queue the commands, or without any all that the log holds. `source` is their file.

        With an `array`, the one command is a task for each of its indexes.
        """
        log = None if log is None else log_path(log)
        spared = [path for path in (log, source) if path]
        settings = self._jobs.settings
        options = completed(options, commands or (), array, self.job, settings, is_mpi, spared)
        if log and commands is None and not os.path.exists(log):
            raise UsageError(f"there is no task log {log}.")
        listed, indexes = (
            None if commands is None else [*commands],
            array.indexes if array else None,
        )
        request = calls.SubmitTasks(listed, options, log, resumes, indexes=indexes)
        while isinstance(answer := self._demand(request), calls.LogHeld):
            if other := living(self._jobs, answer.holder):  # both would run its tasks
                raise UsageError(
                    f"job {other.label} is using {log}.", "Resume it when that has ended."
                )
            request = replace(request, dead=answer.holder[1])
        if answer.elsewhere:
            self._reporter.notice(
                f"{answer.elsewhere} of these were submitted from another directory before, so "
                "here they are new tasks."
            )
        if answer.displaced:
            self._reporter.notice(
                f"the ids {fold_ids(answer.displaced, 5)} now mean tasks of {log}. Those that had "
                "them have ended, and are still in their own log."
            )
        return answer

    def retry(self, choice: Choice) -> list[int]:
        return self._demand(calls.RetryTasks(choice))

    def limit(self, is_changed: bool, limit: int | None = None) -> TaskLimit:
        return self._demand(calls.LimitTasks(is_changed, limit))

    def cancel(self, choice: Choice) -> list[int]:
        """Cancel tasks, and return the ids of those that had not ended."""
        return self._demand(calls.CancelTasks(choice))

    def await_cancelled(self, ids: Sequence[int]) -> None:
        seconds = self._jobs.settings.grace_period + _CANCEL_MARGIN
        if ids and self.wait(Choice(spans_of(ids)), seconds).is_late:
            raise VclustError(
                f"some of those tasks have not ended after {seconds:g} s, as their host does not "
                "answer.",
                "They are stopped when it does.",
            )

    def describe(self, choice: Choice) -> Iterator[TaskInfo]:
        """The tasks, a few at a time. If the job ends meanwhile, its logs give the rest."""
        last = 0
        if self.job.started_at and not self.job.state.ended:
            try:
                for attempt in launcher_link.tries():
                    with attempt, self._connected() as link:
                        for batch in link.updates(calls.ListTasks(choice)):
                            yield from batch
                            last = batch[-1].id
                        return
            except Unreachable:
                if not self.has_ended():
                    raise
        yield from (it for it in self.logs().describe(choice) if it.id > last)

    def wait(
        self, choice: Choice, seconds: float | None, states: Sequence[str] = UNFINISHED
    ) -> Tally:
        """Wait until none of the tasks is in those states."""
        deadline = None if seconds is None else time.monotonic() + seconds
        if not self._await_start(deadline):
            return Tally(dict.fromkeys(TaskState, 0), is_late=True)
        heard, fault = time.monotonic(), ""

        def on_news(news: Tally) -> None:
            nonlocal heard, fault
            heard = time.monotonic()
            if news.fault not in ("", fault):
                self._reporter.notice(f"{news.fault} No task starts until that works again.")
            fault = news.fault
            self._reporter.measure(_measure(news, states))

        try:
            while not self.job.state.ended:
                left = deadline and max(0.01, deadline - time.monotonic())
                try:
                    with closing(launcher_link.connect(self.job)) as link:  # holds nobody up
                        return link.call(calls.AwaitTasks(choice, [*states], left), on_news)
                except Unreachable as error:
                    heard = time.monotonic() if isinstance(error, Busy) else heard
                    limit = min(heard + RECONNECT_SECONDS, deadline or float("inf"))
                    if not self.has_ended() and time.monotonic() > limit:
                        raise
        finally:
            self._reporter.progress(None)
        return Tally(self.logs().count(choice))

    def logs(self) -> Logs:
        return Logs.of_job(self.job, self._directory)

    def _await_start(self, deadline: float | None) -> bool:
        pause = _PAUSE_SECONDS / 10
        while is_unready(self.job):
            if deadline is None:
                self.job = self._jobs.await_start(self.job, self._reporter)
                break
            if time.monotonic() >= deadline:
                return False
            time.sleep(max(0, min(pause := min(2 * pause, 10), deadline - time.monotonic())))
            self.job = self._jobs.select(f"{self.job.backend}:{self.job.id}")
        return True

    def _demand(self, call: Call[Result, None]) -> Result:
        try:
            return self.ask(call)
        except Disconnected as error:
            raise Unreachable(str(error), "`vclust task list` shows what it has done.") from None

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with self._turn:
            self._link = self._link or launcher_link.connect(self.job)
            try:
                yield self._link
            except UsageError:
                raise
            except BaseException:  # which may have left a call unanswered
                self.close()
                raise


def _measure(tally: Tally, awaited: Sequence[str]) -> Measure:
    counts, total = tally.counts, sum(tally.counts.values())
    notes = [f"{counts[it]} {it}" for it in _NOTED_STATES if counts[it]]
    if tally.is_paused:
        notes.insert(0, "paused by `task limit 0`")
    done = total - sum(counts[state] for state in awaited)
    return Measure("waiting", done, total, Unit.TASKS, ", ".join(notes))


def summary(counts: dict[str, int]) -> str:
    order = (*list(TaskState)[2:], TaskState.RUNNING, TaskState.PENDING)
    return ", ".join(f"{counts[state]} {state}" for state in order if counts[state]) or "no tasks"
