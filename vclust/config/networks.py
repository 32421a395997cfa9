"""networks.yaml and resources.yaml: a site's networks across hosts, and named sets of them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..model.errors import UsageError, nearest
from ..model.text import quoted
from .batch import TRUE
from .document import parse_document
from .reading import SITE_DIR, read_text

NETWORKS_FILE = SITE_DIR / "networks.yaml"
RESOURCES_FILE = SITE_DIR / "resources.yaml"
MAX_NETWORKS = 4  # in one set
_LAST_ID = (1 << 24) - 1
_BOUNDS = {
    "mtu": (576, 65000),
    "port": (1, 65535),
    "first-id": (1, _LAST_ID),
    "last-id": (1, _LAST_ID),
}


class Network(NamedTuple):
    name: str
    interface: str | None  # else the one that leads to etcd
    mtu: int | None  # else the most that the interfaces of all the cluster's hosts carry
    port: int
    ids: range


def load_networks(resource_set: str, directory: Path = SITE_DIR) -> list[Network]:
    """Those of a set; an empty name means the default set. A site with no sets has none."""
    networks, sets = _read_both(directory)
    if resource_set and resource_set not in sets:
        known = nearest(resource_set[:80], sets) if sets else "This site has none."
        raise UsageError(f"there is no resource set {quoted(resource_set)}. {known}")
    chosen = sets.get(resource_set or next(_defaults(sets), ""), {})
    return [networks[name] for name in chosen.get("networks", ())]


def all_networks(directory: Path = SITE_DIR) -> list[Network]:
    networks, _ = _read_both(directory)
    return list(networks.values())


def _read_both(directory: Path) -> tuple[dict[str, Network], dict[str, Any]]:
    """The networks and the sets, by name. A fault in either file is an error."""
    networks = _read(directory / NETWORKS_FILE.name, "networks", _check_network, _check_ranges)

    def check_set(field: str, value: str) -> None:
        if field.endswith(".networks") and value not in networks:
            known = nearest(value[:80], networks) if networks else "It has none."
            raise UsageError(f"{NETWORKS_FILE.name} has no network {quoted(value)}. {known}")

    sets = _read(directory / RESOURCES_FILE.name, "resources", check_set, _check_sets)
    return {name: _network(name, network) for name, network in networks.items()}, sets


def _read(path: Path, schema: str, *checks: Any) -> dict[str, Any]:
    return parse_document(path, read_text(path) or b"", schema, *checks)


def _network(name: str, network: dict[str, Any]) -> Network:
    values = network.get("settings", {})
    ids = range(int(values.get("first-id", 1)), int(values.get("last-id", _LAST_ID)) + 1)
    mtu = int(values["mtu"]) if "mtu" in values else None
    return Network(name, values.get("interface"), mtu, int(values.get("port", 4789)), ids)


def _check_network(field: str, value: str) -> None:
    key = field.rpartition(".")[2]
    if key == "interface" and not re.fullmatch(r"\w[\w.-]{0,14}", value, re.ASCII):
        raise UsageError(f"{quoted(value)} is not the name of an interface.")
    if key in _BOUNDS:
        least, most = _BOUNDS[key]
        if not re.fullmatch(r"[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise UsageError(f"{quoted(value)} is not a number from {least} to {most}.")


def _check_ranges(networks: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, network in networks.items():
        if "type" not in network:
            yield f"{name}.type", "it is missing. Write `type: ethernet`."
        if not _network(name, network).ids:
            yield f"{name}.settings.last-id", "it is below first-id."


def _defaults(sets: dict[str, Any]) -> Iterator[str]:
    return (name for name, values in sets.items() if values.get("default") in TRUE)


def _check_sets(sets: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, values in sets.items():
        listed = values.get("networks", ())
        if len(listed) > MAX_NETWORKS or len(set(listed)) < len(listed):
            yield f"{name}.networks", f"it takes up to {MAX_NETWORKS} different networks."
    for name in list(_defaults(sets))[1:]:
        yield f"{name}.default", "another set is the default already."
