"""The networks of a project, and each service's place on them."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network, ip_address

from ..model.stack.project import MAX_CARDS, MAX_NETWORKS, Attachment, Network, StackService
from .mounts import declared
from .nodes import Node, Report

_TAKEN = {
    "10.0.2.0/24": "a VM's way out",
    # 10.200.0.0/16 and the 31 that follow it
    **dict.fromkeys(("10.200.0.0/13", "10.208.0.0/12", "10.224.0.0/13"), "vclust's own networks"),
    "0.0.0.0/8": "reserved addresses",
    "127.0.0.0/8": "the loopback",
    "224.0.0.0/3": "multicast and reserved addresses",
}


def _bridge(model: Node) -> str:
    """The network of `network_mode: bridge`, which is none of the project's own."""
    name = "bridge"
    while name in model.get("networks", {}):
        name += "0"
    return name


def attachments(model: Node, service: Node, report: Report) -> tuple[Attachment, ...]:
    given = service.at("networks")
    if mode := service.get("network_mode"):
        if given.value:
            report.refuse(service.at("network_mode"), "it cannot stand beside `networks`.")
        return () if mode == "none" else (Attachment(_bridge(model)),)
    if not given.value:
        return (Attachment("default"),)
    if len(given.value) > MAX_CARDS:
        report.refuse(given, f"{len(given.value)} networks are past the limit of {MAX_CARDS}.")
    entries = sorted(given.entries().items(), key=lambda entry: -entry[1].get("priority", 0))
    for name, node in entries:
        if name != "default":
            declared(model, "networks", name, node, report)
    return tuple(
        Attachment(name, tuple(filter(None, it.at("aliases").values())), it.get("ipv4_address", ""))
        for name, it in entries
    )


def networks(
    model: Node, services: Sequence[StackService], nodes: Mapping[str, Node], report: Report
) -> tuple[Network, ...]:
    """The networks that the services are on."""
    members: dict[str, list[StackService]] = {}
    for service in services:
        for attachment in service.networks:
            members.setdefault(attachment.network, []).append(service)
    if len(members) > MAX_NETWORKS:
        message = f"{len(members)} networks are past the limit of {MAX_NETWORKS}."
        report.refuse(model.at("networks"), message)
        return ()
    taken = {IPv4Network(subnet): f"{subnet}, {use}" for subnet, use in _TAKEN.items()}
    found, full_names = [], dict[str, str]()
    for name, group in members.items():
        node = model.at("networks", name)
        if node.get("name") and full_names.setdefault(node.get("name"), name) != name:
            other = full_names[node.get("name")]
            report.refuse(node.at("name"), f"the network {other} has this name too. Keep one.")
        subnet = _subnet(node, taken, sum(it.replicas for it in group), report)
        if subnet:
            taken[subnet] = f"{subnet}, the network {name}"
        if not any(it.fault for it in node.walk()):
            _check_addresses(name, subnet, {it.name: (it, nodes[it.name]) for it in group}, report)
        place = node.place if node.value is not None else group[0].place
        found.append(Network(name, node.get("internal", False), str(subnet or ""), place))
    return tuple(found)


def _subnet(
    network: Node, taken: Mapping[IPv4Network, str], vms: int, report: Report
) -> IPv4Network | None:
    pools = [it.at("subnet") for it in network.at("ipam", "config").entries().values()]
    if not (pools := [it for it in pools if it.value]):
        return None
    if pools[1:]:
        report.refuse(pools[1], "a network can have one subnet.")
    subnet = IPv4Network(pools[0].value)
    for other, use in taken.items():
        if subnet.overlaps(other):
            report.refuse(pools[0], f"{subnet} overlaps {use}.")
            break
    if subnet.num_addresses - 3 < vms:  # as in Docker, which keeps one for a gateway
        report.refuse(pools[0], f"{subnet} is too small for {vms} VMs.")
    return subnet


def _check_addresses(
    name: str,
    subnet: IPv4Network | None,
    members: Mapping[str, tuple[StackService, Node]],
    report: Report,
) -> None:
    owners: dict[str, str] = {}
    for service, written in members.values():
        if not (node := written.at("networks", name, "ipv4_address")).value:
            continue
        address = ip_address(node.value)
        if service.replicas > 1:
            report.refuse(node, f"{service.replicas} replicas cannot have one address.")
        elif not subnet:
            report.refuse(node, f"the network {name} needs a subnet, in `ipam.config`.")
        elif address not in subnet or address in (subnet[0], subnet[-1]):
            report.refuse(node, f"{address} is not a host's address in {subnet}.")
        elif owners.setdefault(node.value, service.name) != service.name:
            report.refuse(node, f"{owners[node.value]} has this address too.")
