"""Tasks as `concurrent.futures` futures."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from ..client.forks import reset_in_child
from ..client.tasks.queue import RECONNECT_SECONDS, Tasks
from ..jobs import launcher_link
from ..model.errors import Busy, Unreachable, VclustError
from ..model.tasks.ids import Choice, spans_of
from ..model.tasks.task import TaskState
from ..protocol.blocking import Connection
from ..protocol.task_calls import TaskInfo, WatchAlso, WatchTasks
from ..system.debug_log import ignored


class TaskFuture(Future[TaskInfo]):
    """The future of a task. Its result is the ended task, also after a failure: see `ok`.

    It has an exception only if the outcome cannot be learnt.
    """

    def __init__(self, task_id: int, tasks: Tasks) -> None:
        """Futures come from `Cluster.submit`."""
        super().__init__()
        self.id = task_id
        self._tasks = tasks
        self._final: TaskInfo | None = None
        self._settling = threading.RLock()
        self._owner = os.getpid()

    def result(self, timeout: float | None = None) -> TaskInfo:
        self._catch_up(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._catch_up(timeout)
        return super().exception(timeout)

    def _catch_up(self, timeout: float | None) -> None:
        """Wait for the task in the child of a fork, where no thread completes the future."""
        if os.getpid() != self._owner and not self.done():
            if self._tasks.wait(self._choice, timeout).is_late:
                raise TimeoutError
            self._settle(self.info())

    def info(self) -> TaskInfo:
        """The task as it is now. After `cancel`, it waits until the task's processes are gone."""
        if self._final is not None:
            return self._final
        if self.cancelled():
            self._tasks.await_cancelled([self.id])
        (found,) = self._tasks.describe(self._choice)
        return found

    def status(self) -> str:
        """`pending`, `running`, `succeeded`, `failed` or `cancelled`."""
        return self.info().state

    def running(self) -> bool:
        return not self.done() and self.status() == TaskState.RUNNING

    def cancel(self) -> bool:
        """Cancel the task, also if it runs, without waiting. Return False if it has ended."""
        if not self.done():
            try:
                is_cancelled = bool(self._tasks.cancel(self._choice))
            except VclustError:
                if not self._tasks.job.state.ended:
                    raise
                is_cancelled = False
            self._settle(None if is_cancelled else self.info())
        return self.cancelled()

    @property
    def _choice(self) -> Choice:
        return Choice([(self.id, self.id)])

    def _settle(self, outcome: TaskInfo | Exception | None) -> None:
        """Complete the future; None cancels it. A callback's `sys.exit` ends only the callback."""
        with self._settling, suppress(SystemExit):
            if self.done():
                return
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            elif outcome is None or outcome.state == TaskState.CANCELLED:
                self._final = outcome
                try:
                    super().cancel()
                finally:
                    self.set_running_or_notify_cancel()
            elif outcome.outcome:
                self._final = outcome
                self.set_result(outcome)


class Watcher:
    """Completes futures from a thread, which the queue tells of each end."""

    def __init__(self, tasks: Tasks, own: Tasks) -> None:
        self._tasks = tasks
        self._own = own  # so that a caller who is waiting does not hold this thread up
        self._is_closed = False
        self._begin()
        reset_in_child(self, Watcher._begin)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[int, list[TaskFuture]] = {}
        self._link: Connection | None = None
        self._thread: threading.Thread | None = None

    def watch(self, ids: Sequence[int]) -> list[TaskFuture]:
        futures = [TaskFuture(task_id, self._tasks) for task_id in ids]
        with self._lock:
            for future in futures:
                self._futures.setdefault(future.id, []).append(future)
            link = self._link
            if not self._thread:
                (thread := threading.Thread(target=self._run, daemon=True)).start()
                self._thread = thread
        if link:
            link.note(WatchAlso(list(ids)))
        return futures

    def close(self) -> None:
        with self._lock:
            self._is_closed, thread = True, self._thread
            if self._link:
                self._link.interrupt()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        fault: Exception = VclustError("the cluster was closed before the task had ended.")
        try:
            self._follow()
            if self._futures and self._own.job.state.ended:
                with self._lock:
                    choice = Choice(spans_of(self._futures))
                self._deliver(self._own.logs().describe(choice))
        except Exception as error:
            fault = error
        with self._lock:
            left, self._futures, self._thread = self._futures, {}, None
        for future in (future for same in left.values() for future in same):
            future._settle(fault)

    def _follow(self) -> None:
        """Listen to the queue until the job ends, or this watcher is closed."""
        heard = time.monotonic()
        while True:
            with ignored(Unreachable):
                link = launcher_link.connect(self._own.job)
                try:
                    self._listen(link)
                except Busy:  # idle connections must not keep out those that are waited on
                    self._tasks.close()
                finally:
                    heard = max(heard, link.heard_at)
                    with self._lock:
                        self._link = None
                    link.close()
            if self._own.has_ended(at_once=self._is_closed) or self._is_closed:
                return
            if time.monotonic() > heard + RECONNECT_SECONDS:
                raise Unreachable(f"the job's queue has not answered for {RECONNECT_SECONDS} s.")

    def _listen(self, link: Connection) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._link = link
            link.note(WatchAlso(list(self._futures)))
        link.call(WatchTasks(), self._deliver)

    def _deliver(self, descriptions: Iterable[TaskInfo]) -> None:
        for description in descriptions:
            with self._lock:
                futures = self._futures.pop(description.id, ())
            for future in futures:
                future._settle(description)
