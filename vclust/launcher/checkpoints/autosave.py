"""Decides when a job with `--ckpt` saves itself: now and then, and before it loses its hosts."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from math import inf

from ...checkpoints import margin
from ...model import lifecycle
from ...model.errors import UsageError, VclustError
from ...model.lifecycle import Ending
from ...model.report import describe
from ...model.request import Request
from ...model.units import format_duration
from ...system.debug_log import ignored
from ...system.loop import within
from ..job_log import JobLog

_MEASURE_SECONDS = 60  # the VMs' disks grow
_RETRY_SECONDS = (1, 2, 4, 8)
_AT_LIMIT = "at its time limit"


class Autosaver:
    """The timer of one job's saves.

    `save` is told why the job ends with it, if it does. `measure` says how long one takes.
    """

    def __init__(
        self,
        request: Request,
        grace: float,
        log: JobLog,
        save: Callable[[str], Awaitable[None]],
        measure: Callable[[], Awaitable[float]],
        end: Callable[[Ending], None],
    ) -> None:
        self._request = request
        self._grace = grace
        self._log = log
        self._save = save
        self._measure = measure
        self._end = end
        self._woken = asyncio.Event()
        self._limits: dict[str, float] = {}  # when the job ends, by who says so
        self._estimate = self._longest = 0.0  # of a save, in seconds
        self.eviction = ""  # why the scheduler takes its hosts, as in "on preemption"
        self.fault = ""  # why its last save has not been made

    def set_limit(self, source: str, at: float) -> None:
        self._limits[source] = at
        self._woken.set()

    def evict(self, occasion: str) -> None:
        self.eviction = self.eviction or occasion
        self._woken.set()

    async def check(self) -> None:
        """Before any work begins, raise unless the job can be saved, and get any further."""
        self._estimate = await self._measure()
        left = self._limit - time.monotonic()
        if left < inf:
            self._log.record(
                f"it will save itself {format_duration(self._margin)} before its limit"
            )
        if left <= self._margin and not self.eviction:
            raise UsageError(
                f"its time limit is too short to make progress: {format_duration(left)} is left "
                f"after its start, and saving takes the last {format_duration(self._margin)}.",
                "Give a longer limit, or a shorter --ckpt-margin.",
            )

    async def run(self) -> None:
        meanwhile = [asyncio.create_task(it) for it in (self._save_often(), self._measure_often())]
        try:
            while not self.eviction and (left := self._limit - self._margin - time.monotonic()) > 0:
                await within(min(left, _MEASURE_SECONDS), self._woken)
                self._woken.clear()
        finally:
            for task in meanwhile:
                task.cancel()
            await asyncio.wait(meanwhile)
        self.fault = "its save was too late, so give it a longer --ckpt-margin"
        self._log.record(f"it is saving itself {self.eviction or _AT_LIMIT}")
        for pause in itertools.chain(_RETRY_SECONDS, itertools.repeat(_RETRY_SECONDS[-1])):
            try:
                await self._save(self.eviction or _AT_LIMIT)
                return
            except (VclustError, OSError) as error:
                if (fault := f"its save failed: {describe(error).rstrip('.')}") != self.fault:
                    self._log.record(fault)
                self.fault = fault
            if self.eviction and pause == _RETRY_SECONDS[-1]:
                self._end(lifecycle.imposed(f"it lost its hosts {self.eviction}"))
                return
            await asyncio.sleep(pause)  # the fault may pass, and the job may yet finish

    @property
    def _limit(self) -> float:
        return min(self._limits.values(), default=inf)

    @property
    def _margin(self) -> float:
        longest = max(self._estimate, self._longest)
        return self._request.ckpt_margin or margin.margin_for(longest, self._grace)

    async def _save_often(self) -> None:
        while seconds := self._request.ckpt_every:
            await asyncio.sleep(seconds)
            begun = time.monotonic()
            try:
                await self._save("")
                self._longest = max(self._longest, time.monotonic() - begun)
            except (VclustError, OSError) as error:
                fault = describe(error)
                self._log.notice(f"a periodic checkpoint failed, and the job goes on: {fault}")
            self._woken.set()

    async def _measure_often(self) -> None:
        while True:
            await asyncio.sleep(_MEASURE_SECONDS)
            with ignored(VclustError):
                self._estimate = await self._measure()
