"""The one TCP port of a node agent: for clients, the other hosts' switches, and the launcher.

Each must show the cluster's certificate.
"""

import asyncio
import json
import socket
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..jobs.directory import Endpoint
from ..model.errors import VclustError
from ..system import sockets, tls
from ..system.debug_log import ignored

if TYPE_CHECKING:
    from ..network.switch import Switch

_HANDSHAKES = 64  # each holds memory, and anybody can begin one
_LINK_SECONDS = 30
_RETRY_SECONDS = 1


class Gateway:
    def __init__(self, job_dir: Path, on_end: Callable[[], None]) -> None:
        self._job_dir = job_dir
        self._on_end = on_end
        self._tasks: set[asyncio.Task[None]] = set()
        self._clients: set[asyncio.Task[None]] = set()
        self._listener = tls.listen()
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]

    def serve(self, on_client: Callable[[int], None], switch: "Switch | None") -> None:
        self._on_client, self._switch = on_client, switch
        self._start(self._accept_all())

    async def link(self, own: int, endpoints: Sequence[Endpoint]) -> None:
        """Join the switches of all earlier hosts. Later ones join this."""
        context = tls.context(self._job_dir, server=False)
        try:
            streams = await asyncio.gather(*(_reach(context, peer) for peer in endpoints[:own]))
        except OSError as error:
            raise VclustError(f"the private network cannot reach {error}") from None
        for peer, stream in zip(endpoints, streams, strict=False):
            self._start(self._keep_link(context, peer, stream))

    async def close(self, seconds: float) -> None:
        """Give clients that long to take what is on its way."""
        for task in self._tasks - self._clients:
            task.cancel()
        if self._clients:
            await asyncio.wait(self._clients, timeout=seconds)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._clients.discard)

    async def _accept_all(self) -> None:
        context, turn = tls.context(self._job_dir, server=True), asyncio.Semaphore(_HANDSHAKES)
        with self._listener:
            while True:
                await turn.acquire()
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:  # such as too many open files
                    turn.release()
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    self._start(self._admit(context, connection, turn))

    async def _admit(
        self, context: "tls.Context", connection: socket.socket, turn: asyncio.Semaphore
    ) -> None:
        try:
            stream, greeting = await tls.accept(context, connection)
            purpose = json.loads(greeting)
        except (OSError, ValueError):
            return
        finally:
            turn.release()
        if purpose.get("end"):
            stream[1].close()
            self._on_end()
            return
        if purpose.get("link") or purpose.get("watch"):
            await (self._carry_frames if purpose.get("link") else tls.hold)(stream)
            return
        ours, theirs = socket.socketpair()
        self._clients.update(filter(None, [asyncio.current_task()]))
        self._on_client(theirs.detach())
        await tls.relay(stream, ours)

    async def _carry_frames(self, stream: tls.Stream) -> None:
        if self._switch:
            ours, theirs = socket.socketpair()
            self._switch.plug(theirs.detach(), is_trunk=True)
            await tls.relay(stream, ours)

    async def _keep_link(self, context: "tls.Context", peer: Endpoint, stream: tls.Stream) -> None:
        await self._carry_frames(stream)
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with ignored(OSError):
                await self._carry_frames(await _reach(context, peer))


async def _reach(context: "tls.Context", peer: Endpoint) -> tls.Stream:
    try:
        greeting = sockets.line(link=True)
        return await tls.connect(context, peer.address, peer.port, greeting, _LINK_SECONDS)
    except OSError as error:
        raise OSError(f"{peer.host} ({error}).") from None
