"""Sets of VMs, written as ClusterShell writes them, with names and patterns besides."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, partial

from ..model.definition import vm_name
from ..model.errors import UsageError, nearest
from ..model.hosts.counts import MAX_RANKS
from ..model.text import quoted
from .directory import JobDirectory
from .record import Job

_MAX_LENGTH = 1 << 17
_OPERATORS = {
    ",": set[str].update,
    "!": set[str].difference_update,
    "&": set[str].intersection_update,
    "^": set[str].symmetric_difference_update,
}
_NUMBERED = re.compile(r"vm[0-9]+")
Names = Callable[[], Mapping[str, list[int]]]  # gives the ranks of each name other than vmN


def parse_targets(text: str, job: Job) -> list[int]:
    return ranks_in(text, job.vm_count, cache(partial(_names_of, job)))


def chosen_ranks(sets: Iterable[str], job: Job) -> list[int]:
    """The ranks in any of the sets; with no set, all."""
    return sorted({rank for it in sets for rank in parse_targets(it, job)} or range(job.vm_count))


def parse_target(text: str, job: Job) -> int:
    ranks = parse_targets(text, job)
    if len(ranks) > 1:
        raise UsageError(
            f"{quoted(text)} names {len(ranks)} VMs, and this takes one.",
            f"Choose one of {fold(ranks)}.",
        )
    return ranks[0]


def is_by_number(text: str) -> bool:
    """Whether a set has no names but vmN, and so can be checked before its job exists."""
    return not re.search(r"[A-Za-z_*?]", text.replace("vm", ""))


def ranks_in(text: str, vm_count: int, names: Names = dict) -> list[int]:
    """The ranks in a set such as `vm[0-3,7]!vm2` or `db,web-*`."""
    _check_size(text)
    known = f"This job has {vm_name(0) if vm_count == 1 else f'vm[0-{vm_count - 1}]'}"
    chosen, parts = set[str](), re.findall(r"([,!&^])((?:\[[^][]*\]|[^,!&^])*)", f",{text}")
    for operator, part in parts if text.strip() else ():
        members = set[str]()
        for word in _expand(part.strip(), text):
            members |= {word} if _NUMBERED.fullmatch(word) else _named(word, vm_count, names, known)
        _OPERATORS[operator](chosen, members)
    for name in sorted(chosen):
        if not re.fullmatch(r"vm(0|[1-9][0-9]*)", name) or int(name[2:]) >= vm_count:
            raise UsageError(f"there is no VM {quoted(name)}.", f"{known}.")
    if not chosen:
        raise UsageError(f"{quoted(text)} names no VM.", f"{known}.")
    return sorted(int(name[2:]) for name in chosen)


def _names_of(job: Job) -> dict[str, list[int]]:
    return JobDirectory.of(job).read_roster().ranks_by_name()


def _named(word: str, vm_count: int, names: Names, known: str) -> set[str]:
    others = names()
    if _is_pattern(word):
        found = {name for name in map(vm_name, range(vm_count)) if fnmatchcase(name, word)}
        found |= {vm_name(it) for name in others if fnmatchcase(name, word) for it in others[name]}
    else:
        found = set(map(vm_name, others.get(word, ())))
    if not found:
        advice = f" {nearest(word, others)}" if others else ""
        raise UsageError(f"there is no VM {quoted(word)}.", f"{known}.{advice}")
    return found


def _is_pattern(word: str) -> bool:
    return "*" in word or "?" in word


def _check_size(text: str) -> None:
    """NodeSet expands before anything can be checked, so its work is bounded here."""
    inside = " ".join(re.findall(r"\[[^][]*", text[:_MAX_LENGTH]))
    ranges = re.findall(r"([0-9]{1,12})-([0-9]{1,12})", inside)
    size = sum(abs(int(last) - int(first)) for first, last in ranges)
    is_huge = re.search(r"[0-9]{10}", inside) or re.search(r"vm[0-9]{10}", text)
    if len(text) > _MAX_LENGTH or size > 4 * MAX_RANKS or is_huge:
        raise UsageError(f"{quoted(text)} is past the limit of {MAX_RANKS} VMs.")


def _expand(part: str, text: str) -> list[str]:
    fault = UsageError(
        f"{quoted(text)} is not a set of VMs.", "Write vm0, vm0,vm2, 'vm[0-3]', a name or 'web*'."
    )
    if not part or "@" in part:
        raise fault
    if _is_pattern(part) or not re.search(r"[][]", part):
        return [part]
    from ClusterShell import NodeSet

    if part.count("[") > 1:
        raise fault
    try:
        return list(NodeSet.NodeSet(part, resolver=NodeSet.RESOLVER_NOGROUP))
    except (NodeSet.NodeSetException, ValueError):
        raise fault from None


def fold(ranks: list[int]) -> str:
    return vm_name(ranks[0]) if len(ranks) == 1 else fold_names(map(vm_name, ranks))


def fold_names(names: Iterable[str]) -> str:
    from ClusterShell import NodeSet

    return str(NodeSet.NodeSet.fromlist(names, resolver=NodeSet.RESOLVER_NOGROUP))
