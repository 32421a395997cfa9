"""The one TCP port of a node agent: for clients, the other hosts' switches, and the launcher.

Each must show the cluster's certificate.
"""

import asyncio
import socket
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.errors import VclustError
from ..model.placement import Endpoint
from ..protocol import tls
from ..protocol.peer import Stream
from ..protocol.tls import Purpose
from ..system.debug_log import ignored
from .clients import ClientServer
from .control import ControlServer

if TYPE_CHECKING:
    from ..network.switch import Switch

_LINK_SECONDS = 30
_RETRY_SECONDS = 1


class Gateway:
    def __init__(
        self, job_dir: Path, clients: ClientServer, control: ControlServer, switch: "Switch | None"
    ) -> None:
        self._job_dir = job_dir
        self._clients = clients
        self._control = control
        self._switch = switch
        self._tasks: set[asyncio.Task[None]] = set()
        self._relays: set[asyncio.Task[None]] = set()
        listener = tls.listen()
        self.port: int = listener.getsockname()[1]
        self._start(tls.accept_all(listener, job_dir, self._serve))

    async def link(self, own: int, endpoints: Sequence[Endpoint]) -> None:
        """Join the switches of all earlier hosts. Later ones join this."""
        context = tls.context(self._job_dir, server=False)
        try:
            streams = await asyncio.gather(*(_reach(context, peer) for peer in endpoints[:own]))
        except OSError as error:
            raise VclustError(f"the private network cannot reach {error}") from None
        for peer, stream in zip(endpoints, streams, strict=False):
            self._start(self._keep_link(context, peer, stream))

    async def flush(self, seconds: float) -> None:
        """Give clients that long to take what is on its way."""
        if self._relays:
            await asyncio.wait(self._relays, timeout=seconds)

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._relays.discard)
        return task

    async def _serve(self, stream: Stream, purpose: bytes) -> None:
        match purpose:
            case Purpose.CALLS:
                await self._control.serve(stream)
            case Purpose.TRUNK:
                await self._carry_frames(stream)
            case Purpose.STREAMS:
                ours, theirs = socket.socketpair()
                self._relays.add(self._start(tls.relay(stream, ours)))
                await self._clients.serve(theirs)

    async def _carry_frames(self, stream: Stream) -> None:
        if self._switch:
            ours, theirs = socket.socketpair()
            self._switch.plug(theirs.detach(), is_trunk=True)
            await tls.relay(stream, ours)

    async def _keep_link(self, context: "tls.Context", peer: Endpoint, stream: Stream) -> None:
        await self._carry_frames(stream)
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with ignored(OSError):
                await self._carry_frames(await _reach(context, peer))


async def _reach(context: "tls.Context", peer: Endpoint) -> Stream:
    try:
        return await tls.connect(context, peer.address, peer.port, Purpose.TRUNK, _LINK_SECONDS)
    except OSError as error:
        raise OSError(f"{peer.host} ({error}).") from None
