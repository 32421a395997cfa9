"""The trunks between hosts' switches: a TLS connection for each network and pair of hosts.

Its first byte is the network's number.
"""

import asyncio
import encodings.idna  # noqa: F401
import socket
from collections.abc import Mapping, Sequence

from ..model.errors import VclustError
from ..model.placement import Endpoint
from ..protocol import tls
from ..protocol.peer import Stream
from ..system.debug_log import ignored
from ..system.loop import in_background
from .switch import Switch

_LINK_SECONDS = 30
_RETRY_SECONDS = 1


async def accept(switches: Mapping[int, Switch], stream: Stream) -> None:
    number = await asyncio.wait_for(stream[0].read(1), _LINK_SECONDS)
    if number and number[0] in switches:
        await _carry_frames(switches[number[0]], stream)


async def _carry_frames(switch: Switch, stream: Stream) -> None:
    """Make the connection a port of the switch, until it ends."""
    ours, theirs = socket.socketpair()
    switch.plug(theirs.detach())
    await tls.relay(stream, ours)


async def link(switches: Sequence[Switch], context: tls.Context, peers: Sequence[Endpoint]) -> None:
    """Connect to each peer, and from then on again whenever that connection ends."""

    async def keep(switch: Switch, peer: Endpoint, stream: Stream) -> None:
        await _carry_frames(switch, stream)
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with ignored(VclustError, OSError):
                await _carry_frames(switch, await _reach(context, switch, peer))

    trunks = [(switch, peer) for switch in switches for peer in peers]
    streams = await asyncio.gather(*(_reach(context, *trunk) for trunk in trunks))
    for trunk, stream in zip(trunks, streams, strict=True):
        in_background(keep(*trunk, stream))


async def _reach(context: tls.Context, switch: Switch, peer: Endpoint) -> Stream:
    address, port = peer.trunk_address or peer.address, peer.trunk_port
    try:
        stream = await tls.connect(context, address, port, tls.Purpose.TRUNK, _LINK_SECONDS)
    except OSError as error:
        raise VclustError(f"the private network cannot reach {peer.host} ({error}).") from None
    stream[1].write(bytes([switch.network]))
    return stream
