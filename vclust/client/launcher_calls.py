"""The base of all clients that call a job's launcher."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress

from ..jobs import launcher_link
from ..jobs.record import Job
from ..model.errors import Busy, Unreachable, UsageError
from ..model.report import Reporter
from ..model.states import State
from ..protocol.blocking import Connection
from ..protocol.calls import News
from ..protocol.envelope import Call, Result, Update
from .jobs import Jobs

_PAUSE_SECONDS = 1


class LauncherClient:
    """Makes calls that only a running job can answer, and says so if the job has ended."""

    def __init__(self, jobs: Jobs, job: Job, reporter: Reporter) -> None:
        self._jobs = jobs
        self.job = job
        self._reporter = reporter

    def ask(
        self, call: Call[Result, Update], on_update: Callable[[Update], object] = lambda _: None
    ) -> Result:
        """Wait for the job to be ready, and a while for room at its launcher."""
        self.job = self._jobs.await_ready(self.job, self._reporter)
        try:
            for attempt in launcher_link.tries():
                with attempt, self._connected() as link:
                    result = link.call(call, on_update)
                    break
            return result
        except Unreachable as error:
            if not isinstance(error, Busy) and self.has_ended():
                raise UsageError(self.job.end_message, cause=self.job.cause) from None
            raise

    def has_ended(self, at_once: bool = False) -> bool:
        """Whether the job has ended, which explains a lost connection. Its record may be late."""
        for pause in [0] if at_once else [0, _PAUSE_SECONDS]:
            time.sleep(pause)
            record = self._jobs.directory(self.job).read()
            is_ending = record and (record.state is State.ENDING or record.state.ended)
            with suppress(TimeoutError):
                self.job = self._jobs.wait(self.job, self._jobs.release_seconds if is_ending else 0)
                return True
        return False

    def _ask_showing(self, call: Call[Result, News]) -> Result:
        """Pass its progress and its notices on to the reporter."""
        with self._reporter.working():
            return self.ask(call, lambda news: launcher_link.report(news, self._reporter))

    def _connected(self) -> AbstractContextManager[Connection]:
        return closing(launcher_link.connect(self.job))
