"""Recognises a networks.yaml that was written for pcocc, and gives vclust's equivalent."""

import re
from pathlib import Path

import yaml

from ..model.errors import UsageError
from ..model.text import printable
from .document import compose

_ETHERNET = ("ethernet", "eth", "nat", "pv")
_DEVICES = ("infiniband", "ib", "host-infiniband", "hostib", "genericpci")
_BRIDGED = ("bridged", "bridged-ethernet")
_OWN_SETTINGS = {"dev-prefix", "network-layer", "int-network", "ext-network", "reverse-nat"}
_HEADERS = 50  # bytes of a tunnel, which pcocc's mtu includes and vclust's does not
_MOST_SHOWN = 20


def refuse_if_pcoccs(path: Path, text: bytes) -> None:
    networks = [(name, _fields(node)) for name, node in _fields(compose(path, text)).items()]
    found = [(name, _text(it.get("type")), _fields(it.get("settings"))) for name, it in networks]
    types = {*_ETHERNET, *_DEVICES, *_BRIDGED} - {"ethernet"}
    if any(kind in types or settings.keys() & _OWN_SETTINGS for _, kind, settings in found):
        lines = (line for network in found[:_MOST_SHOWN] for line in _equivalent(*network))
        raise UsageError(
            f"{path} is pcocc's file, and vclust's networks have other settings.",
            "Its equivalent is:\n" + "\n".join(f"  {printable(line[:200])}" for line in lines),
        ) from None


def _equivalent(name: str, kind: str, settings: dict[str, yaml.Node]) -> list[str]:
    if kind in _DEVICES:
        return [f"# {name}: in resources.yaml, list its PCI addresses as a set's `devices` instead"]
    if kind not in _ETHERNET:
        return [f"# {name}: vclust has no {kind} network; take it out of resources.yaml too"]
    lines = [f"{name}:", "  type: ethernet"]
    if re.fullmatch("[0-9]{3,5}", mtu := _text(settings.get("mtu"))):
        lines += ["  settings:", f"    mtu: {int(mtu) - _HEADERS}  # that of the guests"]
    if suffix := _text(settings.get("host-if-suffix")):
        lines.append(f"  # under `settings`, `interface` names the one that has HOST{suffix}")
    if kind == "nat" or (kind != "pv" and _text(settings.get("network-layer")) != "L2"):
        lines.append("  # addresses, NAT and `vclust ssh` need no settings")
    return lines


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {_text(key): value for key, value in pairs}


def _text(node: yaml.Node | None) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) else ""
