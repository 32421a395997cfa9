"""A scheduler's signals to a node agent, which are meant for the commands in its ranks."""

import asyncio
import signal
from collections.abc import Callable, Mapping

from ..system import signals
from .group_signals import Witness
from .host_rank import HostRank
from .rank import Rank

_REPRIEVE_SECONDS = 10  # after TERM, for the launcher to ask its scheduler what that meant
_DELIVERY_SECONDS = 0.05  # in which a scheduler goes through the processes of a step


class StepSignals:
    """Keeps the signals from the agent and its VMs, and passes them on. Make it before any thread.

    TERM is also how a scheduler ends a job. So `ask` is called then, and `end` unless `go_on` is.
    Without an `end`, the launcher sees to that, and a TERM is passed on only at `go_on`.
    """

    def __init__(
        self, ranks: Mapping[int, Rank], ask: Callable[[], bool], end: Callable[[], None] | None
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._ranks = ranks
        self._ask = ask
        self._end = end
        self._reprieve: asyncio.TimerHandle | None = None
        self._withholds_term = False
        signals.intercept_all(lambda number: loop.call_soon_threadsafe(self._hear, number))
        self._witness: Witness | None = Witness()

    def go_on(self) -> None:
        if self._withholds_term:
            self._withholds_term = False
            self._pass_on(signal.SIGTERM)
        if self._reprieve:
            self._reprieve.cancel()
            self._reprieve = None

    def close(self) -> None:
        if self._witness:
            self._witness.close()
            self._witness = None

    def _hear(self, number: int) -> None:
        if number == signal.SIGTERM and not self._end:
            self._withholds_term = True
            self._ask()
            return
        if number == signal.SIGTERM and self._end and not self._reprieve:
            seconds = _REPRIEVE_SECONDS if self._ask() else 0
            self._reprieve = self._loop.call_later(seconds, self._end)
        if number not in signals.STOPPING:  # a job that is suspended stops as a whole
            self._loop.call_later(_DELIVERY_SECONDS, self._pass_on, number)

    def _pass_on(self, number: int) -> None:
        has_reached_hosts = not self._witness or self._witness.has_seen(number)
        for rank in self._ranks.values():
            if not (has_reached_hosts and isinstance(rank, HostRank)):
                rank.warn(number)
