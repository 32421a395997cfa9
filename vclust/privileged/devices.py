"""One network of one cluster on this host: a bridge, a tap for each VM, and VXLAN to the others."""

import json
import re
import shutil
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..model.errors import VclustError
from .messages import HostNetwork
from .programs import PATH, run

_OVERHEAD = {"inet": 50, "inet6": 70}
_GROUPS = 0x76 << 24  # with a network's id, the group of its devices
_FIRST_MAC = 0x5254_0AC8_0001  # of rank 0's first card, as guests set it
# The host takes no part in the network: it drops what guests address to it, and forwards nothing.
_ISOLATION = {
    "ipv4/conf/{}/rp_filter": "1",
    "ipv4/conf/{}/forwarding": "0",
    "ipv6/conf/{}/disable_ipv6": "1",
}


class Underlay(NamedTuple):
    interface: str
    address: str
    mtu: int  # that is left for guests


def _show(kind: str) -> Any:
    return json.loads(run("ip", "-json", "-details", kind, "show") or "[]")


def _batch(program: str, lines: Iterable[str]) -> None:
    run(program, "-batch", "-", lines=lines)


def mac(rank: int, card: int) -> str:
    return (_FIRST_MAC + (card << 16) + rank).to_bytes(6).hex(":")


def find_underlay(interface: str | None, towards: str) -> Underlay:
    """Find the named interface, or else the one that leads to `towards`, a HOST:PORT."""
    source = None
    if not interface:
        host, _, port = towards.rpartition(":")
        family, _, _, _, target = socket.getaddrinfo(host.strip("[]"), port)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # which sends nothing
            source = probe.getsockname()[0]
    for link in _show("address"):
        for found in link.get("addr_info", ()):
            is_named = link["ifname"] == interface and found["scope"] == "global"
            if (is_named or found["local"] == source) and found["scope"] != "host":
                mtu = link["mtu"] - _OVERHEAD[found["family"]]
                return Underlay(link["ifname"], found["local"], mtu)
    fault = f"{interface} is missing or has no address" if interface else "etcd is on the loopback"
    raise VclustError(f"{fault}.", "Set `interface` in networks.yaml to one that joins the hosts.")


def _stem(network_id: int) -> str:
    return f"vc{network_id:06x}"


def existing(network_ids: Iterable[int]) -> list[str]:
    """The names of those devices of these networks that exist."""
    stems = set(map(_stem, network_ids))
    names = (link["ifname"] for link in _show("link")) if stems else ()
    return [name for name in names if name[:8] in stems]


def has_nft() -> bool:
    return bool(shutil.which("nft", path=PATH))


def check_filter(port: int) -> None:
    """Raise an error if the filter would not keep users out, or would stop another's traffic."""
    if int(Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").read_text()) < 1024:
        hint = "As root, set net.ipv4.ip_unprivileged_port_start to 1024."
        raise VclustError("users may send from the ports that mark VXLAN as root's.", hint)
    for link in _show("link"):
        is_ours = re.fullmatch(r"vc[0-9a-f]{6}x", link["ifname"])
        if not is_ours and link.get("linkinfo", {}).get("info_data", {}).get("port") == port:
            hint = "As root, choose another `port` in networks.yaml."
            raise VclustError(f"{link['ifname']} uses port {port}, which vclust filters.", hint)


def _filter(network_id: int, port: int, peers: Sequence[str]) -> None:
    """Let only root, on the cluster's other hosts, send frames into a network.

    Users are kept from the whole port, since one datagram can be cut into several after this.
    """
    check_filter(port)
    family = "ip6" if ":" in peers[0] else "ip"
    rules = [
        f"table inet {_stem(network_id)} {{ chain input {{ type filter hook input priority 0",
        f"udp dport {port} udp sport > 1023 drop",
        f"udp dport {port} {family} saddr {{ {', '.join(peers)} }} accept",
        f"udp dport {port} @th,96,24 {network_id} drop",  # those bits are VXLAN's id
    ]
    run("nft", "--file", "-", lines=[*rules, "}", "}"])


def make(
    network_id: int,
    card: int,
    underlay: Underlay,
    port: int,
    uid: int,
    ranks: Sequence[int],
    peers: Sequence[tuple[str, Sequence[int]]],  # each other host's address and ranks
) -> HostNetwork:
    """Make the devices. `card` is the network's place among a guest's cards."""
    bridge, tunnel, spare = (_stem(network_id) + letter for letter in "bxw")
    taps = [f"{_stem(network_id)}t{index}" for index in range(len(ranks))]
    lines = [f"link add {bridge} type bridge mcast_snooping 0"]
    lines += [f"tuntap add {tap} mode tap user {uid}" for tap in taps]
    lines.append(f"tuntap add {spare} mode tap user {uid} multi_queue")
    if peers:
        _filter(network_id, port, [address for address, _ in peers])
        lines.append(
            f"link add {tunnel} type vxlan id {network_id} local {underlay.address} "
            f"dev {underlay.interface} dstport {port} srcport 512 1023 nolearning"
        )
    _batch("ip", lines)
    ports = [*taps, tunnel] if peers else taps
    for device in (bridge, *ports):
        for name, value in _ISOLATION.items():
            if (setting := Path("/proc/sys/net", name.format(device))).exists():
                setting.write_text(value)
    lines = [f"link set {device} mtu {underlay.mtu} master {bridge}" for device in ports]
    # Nothing learns addresses, so a forged frame cannot redirect traffic.
    lines += [f"link set {device} type bridge_slave learning off" for device in ports]
    lines += [f"link set {device} up" for device in ports]
    _batch("ip", [*lines, f"link set {bridge} mtu {underlay.mtu} arp off up"])
    lines = [f"fdb add {mac(ranks[n], card)} dev {tap} master static" for n, tap in enumerate(taps)]
    for address, theirs in peers:
        lines.append(f"fdb append 00:00:00:00:00:00 dev {tunnel} dst {address}")
        for rank in theirs:
            lines.append(f"fdb add {mac(rank, card)} dev {tunnel} dst {address}")
            lines.append(f"fdb add {mac(rank, card)} dev {tunnel} master static")
    _batch("bridge", lines)
    return HostNetwork(taps, underlay.mtu, spare)


def remove(network_ids: Sequence[int]) -> None:
    """Remove the networks' devices as a group, which takes no longer than removing one does."""
    if devices := existing(network_ids):
        group = _GROUPS + network_ids[0]
        lines = [f"link set {name} group {group}" for name in devices]
        _batch("ip", [*lines, f"link delete group {group}"])
    if network_ids and has_nft():  # adding a table makes sure that it exists
        lines = [f"{verb} table inet {_stem(n)}" for n in network_ids for verb in ("add", "delete")]
        with suppress(VclustError):  # a kernel that refuses this has refused the filter too
            run("nft", "--file", "-", lines=lines)
