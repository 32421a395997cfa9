"""Templates, and definitions that say how many VMs to make of each."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .errors import UsageError, nearest
from .hosts.counts import MAX_RANKS
from .text import quoted

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,63}"  # of a template or an image
HOSTFS = "hostfs"  # built in, unless the user has a template or an image of that name


class Template(NamedTuple):
    """What a backend has to know of a template."""

    name: str
    is_vm: bool
    memory: int  # MiB, unless the request says otherwise
    least_memory: int
    overhead: int  # MiB that QEMU or the agent takes beside that
    cpus: int = 1  # unless the request says otherwise
    is_fixed: bool = False  # by a checkpoint, whatever the request says
    full_node: bool = False
    networks: tuple[str, ...] = ()  # empty: the default one


BUILT_IN = {
    "tiny": Template("tiny", is_vm=True, memory=256, least_memory=128, overhead=64),
    "host": Template("host", is_vm=False, memory=0, least_memory=0, overhead=12),
}


def vm_name(rank: int) -> str:
    return f"vm{rank}"


def rank_of(name: str) -> int:
    """The rank in a name that `vm_name` has made."""
    return int(name.removeprefix("vm"))


def parse_parts(text: str) -> list[tuple[str, int]]:
    """The names and counts in `TEMPLATE[:COUNT],…`."""
    parts, total = [], 0
    for part in text.split(","):
        name, colon, count = part.strip().partition(":")
        if not name:
            raise UsageError(
                f"the definition {quoted(text)} lacks a template.",
                "Write TEMPLATE[:COUNT], as in tiny:4.",
            )
        if colon and not re.fullmatch(r"0{0,9}[1-9][0-9]*", count):
            raise UsageError(
                f"the count in {quoted(part)} must be a whole number from 1 to {MAX_RANKS}."
            )
        if len(count) > 15 or (total := total + int(count or 1)) > MAX_RANKS:
            raise UsageError(f"{quoted(text)} is past the limit of {MAX_RANKS} VMs in a cluster.")
        parts.append((name, int(count or 1)))
    return parts


def parse_definition(text: str, known: Mapping[str, Template] = BUILT_IN) -> tuple[Template, ...]:
    """Expand a definition into the template of each rank."""
    ranks: list[Template] = []
    for name, count in parse_parts(text):
        if name not in known:
            raise UsageError(f"there is no template {quoted(name)}.", nearest(name, known))
        ranks += [known[name]] * count
    return tuple(ranks)
