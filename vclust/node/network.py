"""What a launcher can ask of one host's switches."""

from ..network.forwarder import Forwarder
from ..protocol.net_calls import HostNetCalls
from ..protocol.peer import SendUpdate
from .rank import Node


async def carry_out(
    node: Node, network: Forwarder | None, call: HostNetCalls, send_update: SendUpdate
) -> list[object]:
    return []
