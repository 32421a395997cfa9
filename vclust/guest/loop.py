"""A minimal event loop. asyncio takes half a second to import in an emulated guest."""

import select
import time
from collections.abc import Callable
from typing import Protocol

Callback = Callable[[], object]


class Reactor(Protocol):
    """What this loop and asyncio's have in common."""

    def add_reader(self, fd: int, callback: Callback, /) -> object: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def add_writer(self, fd: int, callback: Callback, /) -> object: ...
    def remove_writer(self, fd: int, /) -> object: ...


class Loop:
    """Calls back when a descriptor may be ready, or a time has come."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, Callback]] = []
        self._running = True

    def add_reader(self, fd: int, callback: Callback, /) -> None:
        self._readers[fd] = callback
        self._watch(fd)

    def remove_reader(self, fd: int, /) -> None:
        if self._readers.pop(fd, None):
            self._watch(fd)

    def add_writer(self, fd: int, callback: Callback, /) -> None:
        self._writers[fd] = callback
        self._watch(fd)

    def remove_writer(self, fd: int, /) -> None:
        if self._writers.pop(fd, None):
            self._watch(fd)

    def call_later(self, seconds: float, callback: Callback) -> None:
        self._timers.append((time.monotonic() + seconds, callback))

    def cancel(self, callback: Callback) -> None:
        self._timers = [timer for timer in self._timers if timer[1] != callback]

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            for fd, events in self._poll.poll(self._milliseconds_to_next_timer()):
                if events & ~select.POLLOUT and fd in self._readers:
                    self._readers[fd]()
                if events & ~select.POLLIN and fd in self._writers:
                    self._writers[fd]()
            now = time.monotonic()
            for timer in [timer for timer in self._timers if timer[0] <= now]:
                if timer in self._timers:
                    self._timers.remove(timer)
                    timer[1]()

    def _milliseconds_to_next_timer(self) -> float | None:
        if not self._timers:
            return None
        seconds = min(when for when, _ in self._timers) - time.monotonic()
        return 1000 * min(max(seconds, 0), 86400)

    def _watch(self, fd: int) -> None:
        events = select.POLLIN if fd in self._readers else 0
        events |= select.POLLOUT if fd in self._writers else 0
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)
