"""The trunks between hosts' switches: one TLS connection for each pair of hosts."""

import asyncio
import encodings.idna  # noqa: F401
import socket
from collections.abc import Sequence

from ..model.errors import VclustError
from ..model.placement import Endpoint
from ..protocol import tls
from ..protocol.peer import Stream
from ..system.debug_log import ignored
from ..system.loop import in_background
from .switch import Switch

_LINK_SECONDS = 30
_RETRY_SECONDS = 1


async def carry_frames(switch: Switch, stream: Stream) -> None:
    """Make the connection a port of the switch, until it ends."""
    ours, theirs = socket.socketpair()
    switch.plug(theirs.detach())
    await tls.relay(stream, ours)


async def link(switch: Switch, context: tls.Context, peers: Sequence[Endpoint]) -> None:
    """Connect to each peer, and from then on again whenever that connection ends."""

    async def keep(peer: Endpoint, stream: Stream) -> None:
        await carry_frames(switch, stream)
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with ignored(VclustError, OSError):
                await carry_frames(switch, await _reach(context, peer))

    streams = await asyncio.gather(*(_reach(context, peer) for peer in peers))
    for peer, stream in zip(peers, streams, strict=True):
        in_background(keep(peer, stream))


async def _reach(context: tls.Context, peer: Endpoint) -> Stream:
    address, port = peer.trunk_address or peer.address, peer.trunk_port
    try:
        return await tls.connect(context, address, port, tls.Purpose.TRUNK, _LINK_SECONDS)
    except OSError as error:
        raise VclustError(f"the private network cannot reach {peer.host} ({error}).") from None
