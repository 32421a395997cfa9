"""networks.yaml and resources.yaml: a site's networks, and named sets of them and of devices."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]")
_BOUNDS = {
    "count": (1, 16),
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


class Pool(Struct, frozen=True):
    """A resource set's PCI devices of one kind."""

    addresses: tuple[str, ...] = ()
    count: int = 1  # for each VM
    companions: tuple[str, ...] = ()  # may be taken from the host along with their IOMMU groups
    withheld: tuple[str, ...] = ()  # under Slurm, `addresses` before other jobs' were taken out


class _Set(Struct):
    networks: list[str] = []
    devices: dict[str, Pool] = {}
    default: bool = False


class Resources(NamedTuple):
    networks: list[Network]
    devices: dict[str, Pool]  # by their kind, which under Slurm is the name of a GRES


def read_resources(resource_set: str | None, parse: Parser, directory: Path) -> Resources:
    """As `networks.load_resources`, with `parse` as the reader of each file."""
    path = directory / NETWORKS_FILE.name
    text = read_text(path) or b""
    networks = parse(path, text, "networks", dict[str, _Entry], _read, _check_networks)

    def read_set(field: str, value: str) -> object:
        if field.endswith(".networks") and value not in networks:
            known = nearest(value[:80], networks) if networks else "It has none."
            raise UsageError(f"{NETWORKS_FILE.name} has no network {quoted(value)}. {known}")
        return value in TRUE if field.endswith(".default") else _read(field, value)

    path = directory / RESOURCES_FILE.name
    text = read_text(path) or b""
    sets = parse(path, text, "resources", dict[str, _Set], read_set, _check_sets)
    if resource_set and resource_set not in sets:
        known = nearest(resource_set[:80], sets) if sets else "This site has none."
        raise UsageError(f"there is no resource set {quoted(resource_set)}. {known}")
    default = next((chosen for chosen in sets.values() if chosen.default), _Set())
    chosen = _Set([*networks]) if resource_set is None else sets.get(resource_set, default)
    named = [replace(networks[name].settings, name=name) for name in chosen.networks]
    return Resources(named, chosen.devices)


def _read(field: str, value: str) -> object:
    key = field.rpartition(".")[2]
    if key == "interface" and not re.fullmatch(r"\w[\w.-]{0,14}", value, re.ASCII):
        raise UsageError(f"{quoted(value)} is not the name of an interface.")
    if key in ("addresses", "companions"):
        if not (found := _ADDRESS.fullmatch(value.lower())):
            raise UsageError(f"{quoted(value)} is not a PCI address, such as 0000:3b:00.0.")
        return found[0] if found[1] else f"0000:{found[0]}"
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
        for kind, pool in sets[name].devices.items():
            if not re.fullmatch(r"[A-Za-z]\w{0,31}", kind, re.ASCII):
                yield f"{name}.devices.{kind}", "name the kind in letters and digits, as a GRES."
            if not pool.count <= len(set(pool.addresses)) == len(pool.addresses):
                yield (
                    f"{name}.devices.{kind}",
                    f"it needs {pool.count} or more addresses, all different.",
                )
    for name in [name for name in sets if sets[name].default][1:]:
        yield f"{name}.default", "another set is the default already."
