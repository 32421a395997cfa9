"""An array: one command as many tasks, each with an index."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from ..errors import UsageError
from ..text import quoted
from .task import MAX_ID, MAX_TASKS, check_number

_PART = r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?"
_FORMS = "Write 1-100, 1,5,7-9, 0-99:10 for every tenth, or 1-100%4 to run four at a time."


class Array(NamedTuple):
    indexes: list[int]  # sorted, and each once
    at_once: int | None = None


def array_of(indexes: Iterable[int], at_once: int | None = None) -> Array:
    """Raise UsageError if a value is wrong, whatever its type."""
    found = list(islice(indexes, MAX_TASKS + 1))
    if len(found) > MAX_TASKS:
        raise UsageError(f"the array is past the limit of {MAX_TASKS:,} tasks.")
    for index in found:
        check_number("an index", index, 0, MAX_ID - 1)
    if at_once is not None:
        check_number("the number of tasks at a time", at_once, 1, MAX_TASKS)
    return Array(sorted(set(found)), at_once)


def parse_array(text: str) -> Array:
    """Read what sbatch's --array takes."""
    fault = UsageError(f"{quoted(text)} is not a list of indexes.", _FORMS)
    whole = re.fullmatch(r"\[?(.*?)\]?(?:%([0-9]{1,9}))?", text.strip(), re.DOTALL)
    assert whole
    spans = []
    for part in whole[1].split(","):
        if not (found := re.fullmatch(_PART, part.strip())):
            raise fault
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or not step:
            raise fault
        spans.append(range(first, last + 1, step))
    return array_of((it for span in spans for it in span), int(whole[2]) if whole[2] else None)
