"""When a job ends by the clock: at its time limit, or because its node agents stay silent."""

import asyncio
import time
from math import inf

from ..batch.allocation import Allocation
from ..model import lifecycle
from ..model.lifecycle import Ending, Lifecycle
from .agents import Agents, name_some
from .job_log import JobLog


class Deadlines:
    def __init__(
        self, allocation: Allocation, life: Lifecycle, log: JobLog, boot_timeout: float
    ) -> None:
        self._allocation, self._life, self._log = allocation, life, log
        self._silence_seconds = 2 * boot_timeout + 30  # a warm image's build, then a boot
        self.begun = self._last_news = 0.0  # until the job has its resources
        self.agents: Agents | None = None

    @property
    def time_limit(self) -> float:
        return self.begun + (self._allocation.time_limit or inf)

    @property
    def seconds_left(self) -> float:
        return min((at for at, _ in self._each()), default=inf) - time.monotonic()

    def begin(self) -> None:
        self.begun = self._last_news = time.monotonic()

    def note_news(self) -> None:
        self._last_news = time.monotonic()

    async def enforce(self) -> None:
        await self._allow_for_slow_hosts()
        for deadline, ending in self._each():
            if deadline <= time.monotonic():
                self._life.end(ending)

    async def _allow_for_slow_hosts(self) -> None:
        """Go on waiting for node agents while their hosts boot, or run a scheduler's prolog."""
        agents, now = self.agents, time.monotonic()
        is_overdue = now >= self._last_news + self._silence_seconds
        if agents and is_overdue and not self._life.ready and not agents.have_started:
            self._log.progress(f"waiting for the scheduler to prepare {name_some(agents.silent)}")
            if await asyncio.to_thread(self._allocation.is_preparing_hosts, now - self.begun):
                self.note_news()

    def _each(self) -> list[tuple[float, Ending]]:
        if not self.begun:
            return []
        deadlines = [(self.time_limit, lifecycle.TIMED_OUT)]
        if self.agents and not self._life.ready:
            seconds, hosts = self._silence_seconds, name_some(self.agents.silent)
            silent = lifecycle.failed(f"the node agent on {hosts} said nothing for {seconds:g} s.")
            deadlines.append((self._last_news + seconds, silent))
        return deadlines
