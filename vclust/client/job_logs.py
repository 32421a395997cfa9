"""All the logs of a job, as they are now or as they grow."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from ..jobs.log_follower import POLL_SECONDS, LogFollower, ServiceLogs
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import VclustError
from ..system.files import refresh
from .jobs import Jobs


class JobLogs:
    """Each call gives what is new. With `ranks`, that is only their consoles and services."""

    def __init__(self, jobs: Jobs, job: Job, ranks: list[int] | None, follows: bool) -> None:
        self._jobs, self._job, self._ranks, self._follows = jobs, job, ranks, follows
        self._directory = directory = jobs.directory(job)
        self._texts = {"": LogFollower(directory.events)} if ranks is None else {}
        for rank in range(job.vm_count) if ranks is None else ranks:
            label = "" if ranks and len(ranks) == 1 else f"{vm_name(rank)}: "
            self._texts[label] = LogFollower(directory.logs / f"{vm_name(rank)}.log")
        self._services: ServiceLogs | None = None

    def rounds(self) -> Iterator[bool]:
        """Yield whenever the logs are to be read, and True for the last time."""
        ended = Future[object]()

        def await_end() -> None:
            try:
                ended.set_result(self._jobs.wait(self._job, None))
            except (VclustError, OSError) as error:
                ended.set_exception(error)

        if self._follows and not self._job.state.ended:
            threading.Thread(target=await_end, daemon=True).start()
            while not ended.done():
                yield False
                wait([ended], POLL_SECONDS)
            ended.result()
        yield True

    def lines(self, is_last: bool) -> Iterator[str]:
        """Its events, its consoles and its services, each line after the name of its source."""
        refresh(self._directory.logs)
        for label, follower in self._texts.items():
            yield from (label + line for line in follower.lines(is_last))
        is_wanted = self._follows or self._directory.echoes_services.read() is not None
        if is_wanted and not self._services and (self._directory.logs / "services").exists():
            ranks = None if self._ranks is None else set(self._ranks)
            self._services = ServiceLogs(self._directory.path, self._directory.read_roster(), ranks)
        if self._services:
            yield from self._services.lines(is_last)

    @property
    def output_files(self) -> list[Path]:
        """Those of a batch job's that have more than `lines` gives."""
        is_known = self._ranks is not None or self._directory.echoes_services.read()
        return [] if is_known else self._jobs.output_files(self._job)
