"""A site's resource sets as a user's commands read them, with each fault at its line."""

from pathlib import Path
from typing import Any

from ..model.errors import UsageError
from .document import parse_document
from .files import SITE_DIR, read_text
from .site_networks import RESOURCES_FILE, Network, Resources, read_resources


def load_resources(resource_set: str | None, directory: Path = SITE_DIR) -> Resources:
    """What a set has. An empty name means the default set, if any; None, all networks."""
    return read_resources(resource_set, _parse, directory)


def _parse(path: Path, text: bytes, schema: str, *rest: Any) -> Any:
    try:
        return parse_document(path, text, schema, *rest)
    except UsageError:
        if schema == "networks":
            from .pcocc_networks import refuse_if_pcoccs

            refuse_if_pcoccs(path, text)
        raise


def load_networks(resource_set: str | None, directory: Path = SITE_DIR) -> list[Network]:
    return load_resources(resource_set, directory).networks


def load_sets(directory: Path = SITE_DIR) -> dict[str, Resources]:
    path = directory / RESOURCES_FILE.name
    text = read_text(path) or b""
    sets = parse_document(path, text, "resources", dict[str, Any], lambda _, value: value)
    return {name: load_resources(name, directory) for name in sets}


def sets_without_networks(directory: Path = SITE_DIR) -> list[str]:
    """The resource sets that put a cluster on vclust's own switch, and take no PCI devices."""
    return [name for name, it in load_sets(directory).items() if not (it.networks or it.devices)]
