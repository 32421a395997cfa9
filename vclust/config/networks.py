"""A site's networks as a user's commands read them, with each fault at its line."""

from pathlib import Path
from typing import Any

from .document import parse_document
from .files import SITE_DIR, read_text
from .site_networks import RESOURCES_FILE, Network, read_networks


def load_networks(resource_set: str | None, directory: Path = SITE_DIR) -> list[Network]:
    """The networks of a set. An empty name means the default set, if any; None, all networks."""
    return read_networks(resource_set, parse_document, directory)


def sets_without_networks(directory: Path = SITE_DIR) -> list[str]:
    """The resource sets that put a cluster on vclust's own switch."""
    path = directory / RESOURCES_FILE.name
    text = read_text(path) or b""
    sets = parse_document(path, text, "resources", dict[str, Any], lambda _, value: value)
    return [name for name in sets if not load_networks(name, directory)]
