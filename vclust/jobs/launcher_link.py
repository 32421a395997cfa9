"""How a client reaches a job's launcher: at its socket, or from another host over TLS."""

import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from ..model.errors import Busy, Cause, Unreachable
from ..model.report import Reporter
from ..protocol import calls
from ..protocol.blocking import Connection
from ..protocol.certificates import MEMBER_NAME
from ..protocol.envelope import SILENCE_SECONDS, Notice, Working
from ..system import sockets
from ..system.debug_log import ignored
from .cluster_dir import LAUNCHER_SOCKET
from .directory import JobDirectory
from .record import Job

_KNOCK_SECONDS = 3
_BUSY_SECONDS = 30
_BUSY_PAUSE_SECONDS = 1


def connect(job: Job, silence: float | None = SILENCE_SECONDS) -> Connection:
    """Connect to the job's launcher. Raise Unreachable."""
    name = f"the launcher of job {job.label}"
    if near := sockets.connect(job.launcher_dir / LAUNCHER_SOCKET):
        return Connection(near, name, silence)
    if job.has_directory and (endpoint := JobDirectory.of(job).read_launcher()):
        from ..protocol.tls import Purpose
        from .tunnels import open_tunnels

        with ignored(FileNotFoundError):  # the key goes with the cluster
            (far,) = open_tunnels(Path(job.job_dir), [endpoint], Purpose.CALLS)
            if isinstance(far, str):
                raise Unreachable(
                    f"{name} {far}.",
                    "Its host must take TCP connections from this one. Or run this command there.",
                    Cause.LAUNCHER,
                )
            return Connection(far, name, silence)
    raise Unreachable(
        f"job {job.label} is ending, and takes no more commands.", cause=Cause.JOB_ENDING
    )


def answers(job: Job) -> bool:
    """Whether the job's launcher answers at its port, which proves that the job lives."""
    with ignored(OSError, UnicodeError):
        if endpoint := JobDirectory.of(job).read_launcher():
            from ..protocol import tls

            context = tls.context(Path(job.job_dir), server=False)
            plain = socket.create_connection((endpoint.address, endpoint.port), _KNOCK_SECONDS)
            with plain, context.wrap_socket(plain, server_hostname=MEMBER_NAME):
                return True
    return False


def tries() -> Iterator[AbstractContextManager[None]]:
    """A context for each try of a call. All but the last suppress Busy."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        yield ignored(Busy)
        from random import uniform

        time.sleep(uniform(0, 2 * _BUSY_PAUSE_SECONDS))
    yield nullcontext()


def report(news: calls.News, reporter: Reporter) -> None:
    match news:
        case Notice(text):
            reporter.notice(text)
        case Working(measure=measure) if measure:
            reporter.measure(measure)
        case Working(text):
            reporter.progress(text or None)


def request_cancel(job: Job) -> None:
    with ignored(Unreachable), closing(connect(job)) as launcher:
        launcher.note(calls.EndJob())


def follow_start(job: Job) -> Iterator[calls.News]:
    """Yield what the launcher says until the cluster is ready.

    Raise Unreachable if it ends first. The deadline is the launcher's own.
    """
    while True:
        with ignored(Busy), closing(connect(job, silence=None)) as launcher:
            yield from launcher.updates(calls.FollowStart())
            return
        time.sleep(_BUSY_PAUSE_SECONDS)
