"""When a job ends by the clock: at its time limit, or because its node agents stay silent."""

import asyncio
import time
from math import inf

from ..batch.allocation import Allocation
from ..model import lifecycle
from ..model.errors import Cause
from ..model.lifecycle import Lifecycle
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
        return min(self.time_limit, self._end_of_silence) - time.monotonic() if self.begun else inf

    @property
    def _end_of_silence(self) -> float:
        is_awaited = self.agents and not self._life.ready
        return self._last_news + self._silence_seconds if is_awaited else inf

    def begin(self) -> None:
        self.begun = self._last_news = time.monotonic()

    def note_news(self) -> None:
        self._last_news = time.monotonic()

    async def enforce(self) -> None:
        await self._allow_for_slow_hosts()
        if self.begun and self.time_limit <= time.monotonic():
            self._life.end(lifecycle.TIMED_OUT)
        if self.agents and self._end_of_silence <= time.monotonic():
            seconds, hosts = self._silence_seconds, name_some(self.agents.silent)
            reason = f"the node agent on {hosts} said nothing for {seconds:g} s."
            self._life.end(lifecycle.failed(reason, Cause.NODE_AGENT))

    async def _allow_for_slow_hosts(self) -> None:
        """Go on waiting for node agents while their hosts boot, or run a scheduler's prolog."""
        agents, now = self.agents, time.monotonic()
        is_overdue = now >= self._last_news + self._silence_seconds
        if agents and is_overdue and not self._life.ready and not agents.have_started:
            self._log.progress(f"waiting for the scheduler to prepare {name_some(agents.silent)}")
            if await asyncio.to_thread(self._allocation.is_preparing_hosts, now - self.begun):
                self.note_news()
