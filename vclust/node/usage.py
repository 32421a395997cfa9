"""Measures what the ranks of one host use."""

from collections.abc import Mapping

from ..network.forwarder import Forwarder
from .rank import Node, Rank


async def measure(node: Node, network: Forwarder | None, ranks: Mapping[int, Rank]) -> list[object]:
    return []
