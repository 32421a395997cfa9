"""What a launcher hears of its VMs' states, and whom it tells."""

import asyncio
from collections.abc import Sequence

from ..batch.allocation import Allocation
from ..model import lifecycle
from ..model.definition import vm_name
from ..model.errors import Cause
from ..model.lifecycle import Ending, Lifecycle
from ..model.states import VmState
from ..protocol.events import VmChanged, VmCrashed
from ..protocol.vm_calls import Reported
from ..system.loop import until
from .job_log import JobLog

_LATE_SECONDS = 30  # for events, which a scheduler carries
_CAUSE_SECONDS = 5
_KEEP_COMMANDS = (VmState.RUNNING, VmState.PAUSED, VmState.FROZEN)


class VmStates:
    def __init__(self, allocation: Allocation, life: Lifecycle, log: JobLog) -> None:
        self._allocation, self._life, self._log = allocation, life, log
        self._counts: dict[int, int] = {}
        self._heard = asyncio.Event()
        self._script_loss: Ending | None = None  # the last thing that has stopped the first VM

    def of(self, rank: int) -> VmState:
        return self._life.unusual.get(rank, VmState.RUNNING)

    def hear(self, change: VmChanged) -> None:
        rank, state, reason = change.rank, change.state, self._placed(change.rank, change.reason)
        self._counts[rank] = change.count
        self._heard.set()
        self._life.vm_changed(rank, state, reason, change.is_earlier, change.cause)
        if not rank and reason and not change.is_earlier and state not in _KEEP_COMMANDS:
            self._script_loss = lifecycle.failed(f"{vm_name(rank)} {reason}", change.cause)
        if state is VmState.FAILED and not self._life.ending and not change.is_earlier:
            self._log.notice(f"{vm_name(rank)} {reason}")
        elif state.is_stalled:
            self._log.stall(rank, reason, change.last_words)
        elif reason and state is not VmState.FAILED:
            self._log.record(f"{vm_name(rank)} {reason}")

    def hear_crash(self, crash: VmCrashed) -> None:
        if crash.is_fatal:
            self._log.last_words(crash.rank, crash.last_words)
            reason = self._placed(crash.rank, crash.reason)
            self._life.end(lifecycle.failed(f"{vm_name(crash.rank)} {reason}", Cause.GUEST))
        else:
            self._log.stall(crash.rank, crash.reason, crash.last_words)

    def note_ending(self) -> None:
        self._heard.set()

    async def catch_up(self, reports: Sequence[Reported]) -> None:
        """Wait for the changes that a call's answer has overtaken."""
        awaited = [*reports]

        def have_come() -> bool:
            while awaited and self._counts.get(awaited[-1].rank, 0) >= awaited[-1].count:
                awaited.pop()
            return not awaited or bool(self._life.ending)

        await until(have_come, self._heard, _LATE_SECONDS)

    async def explain_script(self) -> Ending | None:
        """Why the -b script may have been lost. Its loss can be known before the cause is."""
        await until(lambda: self._script_loss or self._life.ending, self._heard, _CAUSE_SECONDS)
        return self._script_loss

    def _placed(self, rank: int, reason: str) -> str:
        if reason and self._allocation.names_hosts:
            return f"on {self._allocation.placement.host(rank)} {reason}"
        return reason
