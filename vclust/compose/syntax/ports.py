"""A service's `ports`, in their short and long syntax."""

import re
from collections.abc import Hashable

from ...model.errors import UsageError
from ...model.stack.project import Port
from ...model.text import quoted
from ..nodes import Node
from .forms import choice, items, only, read, record, scalar, text
from .scalars import address_or_empty, integer, parse_address

_HINT = "Write [[ADDRESS:]PUBLISHED:]TARGET[/udp], where a port may be a range such as 80-89."


def _span(word: str, least: int = 1) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", word)
    if not found or not least <= int(found[1]) <= int(found[2] or found[1]) <= 65535:
        raise UsageError(f"{quoted(word)} is not a port from {least} to 65535.", _HINT)
    return range(int(found[1]), int(found[2] or found[1]) + 1)


_published = scalar(lambda word: _span(word or "0", 0))
_protocol = only(
    ("tcp", "udp"), "only TCP and UDP are forwarded", scalar(lambda word: word.lower() or "tcp")
)
_long = record(
    {
        "target": integer(1, 65535),
        "published": _published,
        "host_ip": address_or_empty,
        "protocol": _protocol,
        "mode": choice("host", "ingress"),
        "name": text,
        "app_protocol": text,
    },
    required=("target",),
)


def _short(node: Node) -> list[Port]:
    numbers, _, protocol = text(node).value.partition("/")
    rest, _, target = numbers.rpartition(":")
    host, _, published = rest.rpartition(":")
    targets, sources = _span(target), _span(published or "0", 0)
    if len(targets) > 1 and published and len(sources) != len(targets):
        raise UsageError(f"the two ranges of {quoted(node.value)} differ in length.")
    node.context.budget.spend(len(targets))
    kind, host = _protocol(node.part(protocol)).value, host and parse_address(host)
    return [Port(it, sources[n] if published else 0, kind, host) for n, it in enumerate(targets)]


def _entry(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node.having(_short(node))
    return _long(node)


def ports(node: Node) -> Node:
    found: dict[Hashable, Node] = {}
    for item in items(node):
        entry = read(_entry, item)
        if isinstance(entry.value, list):
            found |= {port: item.part(port) for port in entry.value}
        elif any(it.fault for it in entry.walk()):
            found[object()] = entry
        else:
            first = entry.get("published", [0])[0]
            port = Port(
                entry.get("target"), first, entry.get("protocol", "tcp"), entry.get("host_ip", "")
            )
            found[port] = item.part(port)
    return node.having(found)


def exposed(node: Node) -> Node:
    numbers, _, protocol = text(node).value.partition("/")
    if protocol.lower() not in ("", "tcp", "udp", "sctp") or ":" in numbers:
        raise UsageError(f"{quoted(node.value)} is not a port.", "Write 80, 80-89 or 53/udp.")
    _span(numbers)
    return node
