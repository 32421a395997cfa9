"""Lists of task ids, and choices of tasks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import UsageError
from ..text import quoted


def parse_ids(text: str) -> list[tuple[int, int]]:
    """The first and last of each part of a list such as `1-5,9`."""
    spans = []
    for part in re.split(r"[,\s]+", text.strip()):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(f"{quoted(text)} is not a list of task ids such as 7 or 1-5,9.")
        spans.append((int(found[1]), int(found[2] or found[1])))
    return spans


def spans_of(ids: Iterable[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for task_id in sorted(set(ids)):
        first = spans.pop()[0] if spans and spans[-1][1] == task_id - 1 else task_id
        spans.append((first, task_id))
    return spans


def fold_ids(ids: Iterable[int], most: int | None = None) -> str:
    parts = [str(a) if a == b else f"{a}-{b}" for a, b in spans_of(ids)]
    return ",".join([*parts[:most], "..."] if most and len(parts) > most else parts)


class Choice(NamedTuple):
    """A choice of tasks: those that meet all that is given."""

    spans: list[tuple[int, int]] | None = None
    name: str | None = None
    states: tuple[str, ...] = ()
