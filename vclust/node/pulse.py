"""Finds out that a guest has frozen, where a client would otherwise wait for it for ever."""

import asyncio
from collections.abc import Callable

ASKING_SECONDS = 5
SILENCE_SECONDS = 60


class Pulse:
    """A command may be silent, so the guest is asked something that it must answer.

    A guest that answers once keeps that command, whatever befalls it later: it may be continued.
    """

    def __init__(self, ask: Callable[[], object], is_paused: Callable[[], bool]) -> None:
        self._ask = ask
        self._is_paused = is_paused
        self._loop = asyncio.get_running_loop()
        self._waiting: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def expect(self, on_silence: Callable[[], None]) -> None:
        self._waiting.append(on_silence)
        self._timer = self._timer or self._loop.call_later(ASKING_SECONDS, self._probe)

    def forget(self) -> None:
        """The guest has been heard, or has gone."""
        if self._timer:
            self._timer.cancel()
            self._timer, self._waiting = None, []

    def _probe(self) -> None:
        if self._is_paused():
            self._timer = self._loop.call_later(ASKING_SECONDS, self._probe)
        else:
            self._timer = self._loop.call_later(SILENCE_SECONDS - ASKING_SECONDS, self._give_up)
            self._ask()

    def _give_up(self) -> None:
        if self._is_paused():
            self._probe()
            return
        waiting, self._timer, self._waiting = self._waiting, None, []
        for on_silence in waiting:
            on_silence()
