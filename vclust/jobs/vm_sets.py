"""Sets of VMs, written as ClusterShell writes them."""

import re
from collections.abc import Iterable

from ..model.definition import vm_name
from ..model.errors import UsageError
from ..model.host_counts import MAX_RANKS
from ..model.text import quoted

_MAX_LENGTH = 1 << 17


def parse_targets(text: str, vm_count: int) -> list[int]:
    """The ranks in a set such as `vm[0-3,7]!vm2`."""
    names: Iterable[str] = [text] if re.fullmatch(r"vm[0-9]+", text) else _expand(text)
    known = vm_name(0) if vm_count == 1 else f"vm[0-{vm_count - 1}]"
    ranks = set()
    for name in names:
        match = re.fullmatch(r"vm(0|[1-9][0-9]{0,8})", name)
        if not match or int(match[1]) >= vm_count:
            raise UsageError(f"there is no VM {quoted(name)}.", f"This job has {known}.")
        ranks.add(int(match[1]))
    if not ranks:
        raise UsageError(f"{quoted(text)} names no VM.", f"This job has {known}.")
    return sorted(ranks)


def chosen_ranks(sets: Iterable[str], vm_count: int) -> list[int]:
    """The ranks in any of the sets; with no set, all."""
    return sorted(
        {rank for text in sets for rank in parse_targets(text, vm_count)} or range(vm_count)
    )


def parse_target(text: str, vm_count: int) -> int:
    ranks = parse_targets(text, vm_count)
    if len(ranks) > 1:
        raise UsageError(f"{quoted(text)} names {len(ranks)} VMs, and this takes one.")
    return ranks[0]


def _expand(text: str) -> Iterable[str]:
    from ClusterShell import NodeSet

    # NodeSet expands before anything can be checked, so its work is bounded here.
    ranges = re.findall(r"([0-9]{1,12})-([0-9]{1,12})", text[:_MAX_LENGTH])
    size = sum(abs(int(last) - int(first)) for first, last in ranges)
    if len(text) > _MAX_LENGTH or size > 4 * MAX_RANKS or re.search(r"[0-9]{10}", text):
        raise UsageError(f"{quoted(text)} is past the limit of {MAX_RANKS} VMs.")
    fault = UsageError(f"{quoted(text)} is not a set of VMs.", "Write vm0, vm0,vm2 or 'vm[0-3]'.")
    if re.search(r"\][^,!&^\s]|[@*?]", text):
        raise fault
    try:
        return list(NodeSet.NodeSet(text, resolver=NodeSet.RESOLVER_NOGROUP))
    except (NodeSet.NodeSetException, ValueError):
        raise fault from None


def fold(ranks: list[int]) -> str:
    return vm_name(ranks[0]) if len(ranks) == 1 else fold_names(map(vm_name, ranks))


def fold_names(names: Iterable[str]) -> str:
    from ClusterShell import NodeSet

    return str(NodeSet.NodeSet.fromlist(names, resolver=NodeSet.RESOLVER_NOGROUP))
