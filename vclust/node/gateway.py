"""A node agent's TCP port for clients and the launcher.

Each must show the cluster's certificate.
"""

import asyncio
import socket
from pathlib import Path

from ..protocol import tls
from ..protocol.peer import Stream
from ..protocol.tls import Purpose
from .clients import ClientServer
from .control import ControlServer


class Gateway:
    def __init__(self, job_dir: Path, clients: ClientServer, control: ControlServer) -> None:
        self._clients = clients
        self._control = control
        self._relays: set[asyncio.Task[None]] = set()
        listener, context = tls.listen(), tls.context(job_dir, server=True)
        self.port: int = listener.getsockname()[1]
        self._accepting = asyncio.create_task(tls.accept_all(listener, context, self._serve))

    async def flush(self, seconds: float) -> None:
        """Give clients that long to take what is on its way."""
        if self._relays:
            await asyncio.wait(self._relays, timeout=seconds)

    async def _serve(self, stream: Stream, purpose: bytes) -> None:
        match purpose:
            case Purpose.CALLS:
                await self._control.serve(stream)
            case Purpose.STREAMS:
                ours, theirs = socket.socketpair()
                self._relays.add(relay := asyncio.create_task(tls.relay(stream, ours)))
                relay.add_done_callback(self._relays.discard)
                await self._clients.serve(theirs)
