"""networks.yaml and resources.yaml: a site's networks across hosts, and named sets of them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..model.errors import UsageError, nearest
from ..model.text import quoted
from .files import SITE_DIR, TRUE, read_text

NETWORKS_FILE = SITE_DIR / "networks.yaml"
RESOURCES_FILE = SITE_DIR / "resources.yaml"
MAX_NETWORKS = 4  # in one set
Parser = Callable[..., Any]
_LAST_ID = (1 << 24) - 1
_BOUNDS = {
    "mtu": (576, 65000),
    "port": (1, 65535),
    "first-id": (1, _LAST_ID),
    "last-id": (1, _LAST_ID),
}


class Network(Struct, frozen=True, rename="kebab"):
    name: str = ""
    interface: str | None = None  # else the one that leads to etcd
    mtu: int | None = None  # else the most that the interfaces of all the cluster's hosts carry
    port: int = 4789
    first_id: int = 1
    last_id: int = _LAST_ID

    @property
    def ids(self) -> range:
        return range(self.first_id, self.last_id + 1)


class _Entry(Struct):
    type: str | None = None
    settings: Network = Network()


class _Set(Struct):
    networks: list[str] = []
    default: bool = False


def read_networks(resource_set: str | None, parse: Parser, directory: Path) -> list[Network]:
    """As `networks.load_networks`, with `parse` as the reader of each file."""
    path = directory / NETWORKS_FILE.name
    text = read_text(path) or b""
    networks = parse(path, text, "networks", dict[str, _Entry], _read, _check_networks)

    def read_set(field: str, value: str) -> object:
        if field.endswith(".networks") and value not in networks:
            known = nearest(value[:80], networks) if networks else "It has none."
            raise UsageError(f"{NETWORKS_FILE.name} has no network {quoted(value)}. {known}")
        return value in TRUE if field.endswith(".default") else value

    path = directory / RESOURCES_FILE.name
    text = read_text(path) or b""
    sets = parse(path, text, "resources", dict[str, _Set], read_set, _check_sets)
    if resource_set and resource_set not in sets:
        known = nearest(resource_set[:80], sets) if sets else "This site has none."
        raise UsageError(f"there is no resource set {quoted(resource_set)}. {known}")
    default = next((chosen for chosen in sets.values() if chosen.default), _Set())
    names = networks if resource_set is None else sets.get(resource_set, default).networks
    return [replace(networks[name].settings, name=name) for name in names]


def _read(field: str, value: str) -> object:
    key = field.rpartition(".")[2]
    if key == "interface" and not re.fullmatch(r"\w[\w.-]{0,14}", value, re.ASCII):
        raise UsageError(f"{quoted(value)} is not the name of an interface.")
    if key not in _BOUNDS:
        return value
    least, most = _BOUNDS[key]
    if not re.fullmatch(r"[0-9]{1,9}", value) or not least <= int(value) <= most:
        raise UsageError(f"{quoted(value)} is not a number from {least} to {most}.")
    return int(value)


def _check_networks(networks: dict[str, _Entry]) -> Iterator[tuple[str, str]]:
    for name, network in networks.items():
        if not network.type:
            yield f"{name}.type", "it is missing. Write `type: ethernet`."
        if network.settings.last_id < network.settings.first_id:
            yield f"{name}.settings.last-id", "it is below first-id."


def _check_sets(sets: dict[str, _Set]) -> Iterator[tuple[str, str]]:
    for name, listed in ((name, sets[name].networks) for name in sets):
        if len(listed) > MAX_NETWORKS or len(set(listed)) < len(listed):
            yield f"{name}.networks", f"it takes up to {MAX_NETWORKS} different networks."
    for name in [name for name in sets if sets[name].default][1:]:
        yield f"{name}.default", "another set is the default already."
