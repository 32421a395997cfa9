"""What Python callers pass, as the rest of vclust has it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..jobs.record import Job
from ..jobs.vm_sets import chosen_ranks
from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.tasks.array import Array, array_of, parse_array
from ..model.tasks.ids import Choice, spans_of
from ..model.tasks.task import MAX_ID, TaskState, Words, check_text, check_words
from ..model.units import MAX_SECONDS

PathLike = str | os.PathLike[str]
# An argument list, or a line of shell.
CommandLike = str | Sequence[PathLike]


class Ranked:
    """What a handle on a VM is to those who take it as an argument."""

    rank: int


VmLike = str | int | Ranked
# A set such as "vm[0-3]", a name, a rank, a handle, or several of those.
Vms = VmLike | Iterable[VmLike]
# None means all.
TaskIds = int | Iterable[int] | None


def text_of(value: PathLike) -> str:
    try:
        return os.fsdecode(value)
    except TypeError:
        raise UsageError(f"expected text or a path, and got {value!r}.") from None


def optional_text(value: PathLike | None) -> str | None:
    return None if value is None else text_of(value)


def words_of(command: CommandLike) -> Words:
    if isinstance(command, bytes) or not isinstance(command, Iterable):
        raise UsageError(f"a command is a list of arguments or a line of shell, not {command!r}.")
    words = command if isinstance(command, str) else list(map(text_of, command))
    check_words(words)
    return words


def checked_array(indexes: str | Iterable[int], at_once: int | None) -> Array:
    if isinstance(indexes, str):
        indexes, written = parse_array(indexes)
        at_once = written if at_once is None else at_once
    if isinstance(indexes, bytes) or not isinstance(indexes, Iterable):
        raise UsageError(f"{indexes!r} is not a list of indexes.", 'Write range(100), or "0-99".')
    return array_of((int(it) if isinstance(it, Integral) else it for it in indexes), at_once)


def several(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def ranks_of(vms: Vms | None, job: Job) -> list[int]:
    if vms is None:
        return list(range(job.vm_count))
    parts = [vms] if isinstance(vms, VmLike) else list(vms)
    if not parts:
        raise UsageError("the list of VMs is empty.", "None means all.")
    named = (it.rank if isinstance(it, Ranked) else it for it in parts)
    return chosen_ranks([it if isinstance(it, str) else vm_name(it) for it in named], job)


def one_rank(vm: VmLike, job: Job) -> int:
    if len(ranks := ranks_of(vm, job)) > 1:
        raise UsageError(f"{vm!r} names {len(ranks)} VMs, and this takes one.")
    return ranks[0]


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not (type(seconds) in (int, float) and 0 <= seconds <= MAX_SECONDS):
        raise UsageError(f"a timeout is a number of seconds, not {seconds!r}.")
    return seconds


def choice_of(ids: TaskIds, name: str | None, states: str | Iterable[str] = ()) -> Choice:
    """The tasks that meet all that is given. An empty list of ids chooses none."""
    numbers = None if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
    for number in numbers or ():
        if type(number) is not int or not 0 <= number <= MAX_ID:
            raise UsageError(f"{number!r} is not a task's id.")
    if name is not None:
        check_text(name)
    for state in (chosen := tuple(several(states))):
        if state not in list(TaskState):
            raise UsageError(f"{state!r} is not a task's state.", f"Write {', '.join(TaskState)}.")
    return Choice(None if numbers is None else spans_of(numbers), name, chosen)


def keywords(given: Mapping[str, Any], known: type) -> dict[str, Any]:
    """Keyword arguments, with paths as text. Raise TypeError for one that `known` lacks."""
    if unknown := set(given) - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    paths = given.keys() & {"cwd", "stdin", "stdout", "stderr", "log"}
    return {**given, **{name: optional_text(given[name]) for name in paths}}
