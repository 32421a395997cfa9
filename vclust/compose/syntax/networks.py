"""The syntax of `networks`, in a service and at the top, and of `extra_hosts`."""

import ipaddress
from collections.abc import Hashable

from ...model.errors import UsageError
from ...model.text import quoted
from ..nodes import Node
from .forms import Form, items, listed, mapping, only, read, record, refused, scalar, text, warned
from .mounts import labels
from .scalars import address, address_or_empty, flag, host_name, integer, parse_address

_IPV4 = "the networks have IPv4 only"
OWN_CARDS = "vclust sets up the networks and their cards"


def _extra_host(node: Node) -> Node:
    name, _, where = text(node).value.partition("=" if "=" in node.value else ":")
    if where == "host-gateway":
        raise UsageError("host-gateway cannot be honoured: a VM does not reach its host by name.")
    if not name or not where:
        raise UsageError(f"{quoted(node.value)} is not NAME=ADDRESS.")
    return node.having((host_name(node.part(name)).value, parse_address(where)))


def extra_hosts(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return listed(_extra_host)(node)
    found: dict[Hashable, Node] = {}
    for name, child in mapping(node).items():
        if child.tag:
            raise UsageError(f"put {child.tag} on all of `extra_hosts`, not on one host.")
        for item in items(child) if isinstance(child.value, list) else [child]:
            if not (item := read(text, item)).fault:
                item = read(_extra_host, item.part(f"{name}={item.value or ''}"))
            found[item.value or object()] = item
    return node.having(found)


@scalar
def _subnet(word: str) -> str:
    if ":" in word:
        raise UsageError(f"{quoted(word)} cannot be honoured: {_IPV4}.")
    try:
        return str(ipaddress.IPv4Network(word))
    except ValueError:
        raise UsageError(f"{quoted(word)} is not a subnet such as 172.20.0.0/24.") from None


ATTACHMENT: dict[str, Form] = {
    "aliases": listed(host_name),
    "ipv4_address": address_or_empty,
    "priority": integer(-(1 << 31)),
    "gw_priority": integer(-(1 << 31)),
    "ipv6_address": refused(_IPV4),
    **dict.fromkeys(
        ("interface_name", "link_local_ips", "mac_address", "driver_opts"), refused(OWN_CARDS)
    ),
}
_POOL: dict[str, Form] = {
    "subnet": _subnet,
    "gateway": warned(address, "the way out is not on this network"),
    **dict.fromkeys(("ip_range", "aux_addresses"), refused("vclust chooses the free addresses")),
}
NETWORK: dict[str, Form] = {
    "internal": flag,
    "ipam": record(
        {
            "config": listed(record(_POOL, required=("subnet",)), lambda it: it.get("subnet")),
            "driver": only(("", "default"), OWN_CARDS),
            "options": refused(OWN_CARDS),
        }
    ),
    "name": text,
    "labels": labels,
    "attachable": flag,
    "driver": only(("", "bridge", "overlay"), OWN_CARDS),
    "driver_opts": refused(OWN_CARDS),
    "enable_ipv4": only((True,), _IPV4, flag),
    "enable_ipv6": only((False,), _IPV4, flag),
    "external": only(
        (False,),
        "a cluster has no networks but its own",
        lambda it: it.having(True) if isinstance(it.value, dict) else flag(it),
    ),
}
