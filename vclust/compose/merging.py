"""Lays one file's values over another's. The forms have made mappings of all lists."""

from .nodes import Budget, Node


def merge(base: Node, over: Node) -> Node:
    """Merge two nodes. The tags of `over` stay, as they also act on files before `base`."""
    if over.tag or over.is_whole or over.fault:
        return over
    if over.value is None:
        return base
    if not isinstance(over.value, dict):
        return over
    if not isinstance(base.value, dict):
        return base if base.fault else over
    found = dict(base.value)
    for key, child in over.value.items():
        found[key] = merge(found[key], child) if key in found else child
    return base.having(found, warning=over.warning or base.warning)


def settled(node: Node, budget: Budget) -> Node:
    """The node without its tags, and without what has been reset."""
    if not isinstance(node.value, dict):
        return node.having(node.value, tag="") if node.tag else node
    budget.spend(len(node.value))
    found = {key: settled(it, budget) for key, it in node.value.items() if it.tag != "!reset"}
    return node.having(found, tag="")
