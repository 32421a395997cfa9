"""Makes a call that only a running job can answer, and says so if the job has ended."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from ..jobs import launcher_link
from ..jobs.record import Job
from ..model.errors import Busy, Unreachable, UsageError
from ..model.report import Reporter
from ..protocol.blocking import Connection
from ..protocol.calls import RankCall
from ..protocol.envelope import Call, Result, Update
from . import job_end
from .jobs import Jobs


class JobEnded(UsageError):
    job: Job


def ask(
    jobs: Jobs,
    job: Job,
    call: Call[Result, Update],
    on_update: Callable[[Update], object] = lambda _: None,
    connected: Callable[[], AbstractContextManager[Connection]] | None = None,
) -> Result:
    """Use a connection of its own, unless `connected` gives one. Wait a while for room."""
    try:
        for attempt in launcher_link.tries():
            with attempt, connected() if connected else closing(launcher_link.connect(job)) as link:
                result = link.call(call, on_update)
                break
        return result
    except Busy:
        raise
    except Unreachable:
        if ended := job_end.ended(jobs, job):
            error = JobEnded(ended.end_message)
            error.job = ended
            raise error from None
        raise


def ask_ranks(jobs: Jobs, job: Job, call: RankCall[Result], reporter: Reporter) -> list[Result]:
    with reporter.working():
        return ask(jobs, job, call, lambda news: launcher_link.report(news, reporter))
