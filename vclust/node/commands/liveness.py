"""Finds out that a guest has frozen. A command may be silent, so the guest is asked."""

import asyncio
from collections.abc import Callable

ASKING_SECONDS = 5
SILENCE_SECONDS = 60


class LivenessProbe:
    """Asks a silent guest for a sign of life. It counts ticks, so suspension is no freeze."""

    def __init__(
        self,
        ask: Callable[[], object],
        is_paused: Callable[[], bool],
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` learns whether the guest is frozen."""
        self._ask = ask
        self._is_paused = is_paused
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._ticks = 0  # since it was last heard
        self._is_frozen = False
        self._timer = self._loop.call_later(ASKING_SECONDS, self._tick)

    def hear(self) -> None:
        self._ticks = 0
        if self._is_frozen:
            self._is_frozen = False
            self._on_change(False)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(ASKING_SECONDS, self._tick)
        self._ticks = 0 if self._is_paused() else self._ticks + 1
        if self._ticks == 2:
            self._ask()
        elif self._ticks * ASKING_SECONDS > SILENCE_SECONDS and not self._is_frozen:
            self._is_frozen = True
            self._on_change(True)
