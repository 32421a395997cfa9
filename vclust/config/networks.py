"""A site's networks as a user's commands read them, with each fault at its line."""

from pathlib import Path

from .document import parse_document
from .files import SITE_DIR
from .site_networks import Network, read_networks


def load_networks(resource_set: str | None, directory: Path = SITE_DIR) -> list[Network]:
    """The networks of a set. An empty name means the default set, if any; None, all networks."""
    return read_networks(resource_set, parse_document, directory)
