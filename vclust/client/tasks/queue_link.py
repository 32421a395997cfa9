"""A client's connection to a job's task queue, through any of its node agents."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ...batch.control import divert
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...jobs.routes import open_routes
from ...model.errors import Busy, Unreachable, UsageError, VclustError
from ...system import sockets
from ...system.debug_log import ignored
from ...system.directories import host_name

_SILENCE_SECONDS = 60  # the queue says something every five
_HOSTS_TRIED = 4


def _gates(job: Job, directory: JobDirectory) -> list[int]:
    """A rank for each of a few hosts, with this one first."""
    if not job.job_dir:
        return [0]
    placement = directory.read_placement()
    ends = sorted(directory.read_endpoints(), key=lambda end: end.hostname != host_name())
    return [placement.ranks_on(end.host)[0] for end in ends[:_HOSTS_TRIED]] or [0]


class QueueLink:
    """It raises Unreachable when the connection ends, as it does with the job."""

    def __init__(self, job: Job, directory: JobDirectory) -> None:
        self._label = job.label
        self._sending = threading.Lock()
        for rank in _gates(job, directory):
            try:
                found = open_routes(job, [rank])[0][1]
            except VclustError as error:
                raise Unreachable(str(error)) from None
            if not isinstance(found, str):
                break
        else:
            raise Unreachable(f"the queue of job {job.label} cannot be reached: vm{rank} {found}.")
        found.settimeout(_SILENCE_SECONDS)
        self._connection = divert(found, to="queue")
        self._lines = found.makefile("rb")
        try:
            if refusal := self._receive().get("busy"):
                raise Busy(refusal)
        except BaseException:
            self.close()
            raise

    def interrupt(self) -> None:
        """From another thread."""
        with ignored(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # a fork may have a copy
        self._lines.close()
        self._connection.close()

    def send(self, **message: Any) -> None:
        with self._sending, ignored(OSError):  # reading finds that out
            self._connection.sendall(sockets.line(**message))

    def answer(self, on_news: Callable[[Any], object] = lambda _: None) -> Any:
        while "done" not in (message := self._next()):
            on_news(message["news"])
        return message["done"]

    def news(self) -> Iterator[Any]:
        """For a request whose answer is all in its news. The queue sends as fast as it is read."""
        while "done" not in (message := self._next()):
            yield message["news"]

    def _next(self) -> sockets.Message:
        while not (message := self._receive()):  # a sign of life
            pass
        if "error" in message:
            raise (UsageError if message.get("is_usage") else VclustError)(message["error"])
        return message

    def _receive(self) -> sockets.Message:
        line = b""
        try:
            with suppress(ConnectionError):
                line = self._lines.readline()
        except TimeoutError:
            raise Unreachable(
                f"the queue of job {self._label} has said nothing for {_SILENCE_SECONDS} s."
            ) from None
        if not line.endswith(b"\n"):
            raise Unreachable(f"the connection to the queue of job {self._label} was lost.")
        return dict(json.loads(line))
