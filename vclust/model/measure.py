"""How far long work has come."""

import time
from collections.abc import Callable, Collection
from enum import StrEnum
from typing import IO, NamedTuple

from .units import format_bytes

_SECONDS_APART = 0.1


class Unit(StrEnum):
    BYTES = "bytes"
    TASKS = "tasks"
    STEPS = "steps"


class Measure(NamedTuple):
    what: str  # such as "importing debian"
    done: int
    total: int | None = None
    unit: Unit = Unit.BYTES
    detail: str = ""

    @property
    def amount(self) -> str:
        """Such as "3 MiB of 20 MiB", or "2 of 5 steps"."""
        counts = [self.done, self.total] if self.total else [self.done]
        if self.unit is Unit.BYTES:
            return " of ".join(map(format_bytes, counts))
        return f"{' of '.join(map(str, counts))} {self.unit}"

    def __str__(self) -> str:
        return f"{self.what}: {self.amount}" + (self.detail and f"; {self.detail}")


def combined(what: str, parts: Collection[Measure]) -> Measure:
    """The bytes of work that is done in several places."""
    totals = [part.total for part in parts]
    total = None if None in totals else sum(filter(None, totals))
    return Measure(what, sum(part.done for part in parts), total)


class Meter:
    """Counts the bytes of one piece of work after another, and sends a measure now and then."""

    def __init__(self, send: Callable[[Measure], None] = lambda _: None) -> None:
        self._send = send
        self._what = ""
        self._total: int | None = None
        self._done, self._due = 0, 0.0

    def begin(self, what: str, total: int | None = None) -> "Meter":
        self._what, self._total, self._done, self._due = what, total, 0, 0.0
        self.add(0)
        return self

    def add(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) >= self._due or self._done == self._total:
            self._due = now + _SECONDS_APART
            self._send(Measure(self._what, self._done, self._total))


class MeteredFile:
    """A file to read, whose bytes a meter counts."""

    def __init__(self, file: IO[bytes], meter: Meter) -> None:
        self._file = file
        self._meter = meter

    def read(self, size: int = -1) -> bytes:
        self._meter.add(len(data := self._file.read(size)))
        return data
