"""Relays commands between clients and the ranks of this host."""

import asyncio
import socket
from collections.abc import Mapping

from ..guest import wire
from ..guest.command import SKIPPED, Result
from ..guest.link import Link
from ..guest.wire import Kind, Payload, ProtocolError
from ..model.errors import VclustError
from ..model.hosts.placement import Slot
from ..protocol import envelope
from ..protocol.listening import accept_all, open_files_limit, too_many_clients
from ..protocol.streams import RunCommand
from ..system import codec
from ..system.debug_log import ignored
from .commands.channel import Channel
from .rank import Rank

_RELAYED = frozenset(
    {Kind.STDIN, Kind.STDIN_END, Kind.CREDIT, Kind.SIGNAL, Kind.RESIZE, Kind.CLOSE, Kind.STOP}
)
# The descriptors that each takes. A host rank's agent, with the same limit, has a command's pipes.
_OWN, _A_HOST, _A_VM, _A_HOST_RANK, _A_TASK, _A_CLIENT = 32, 6, 16, 2, 3, 4
_PAST_THE_LIMIT = 16  # connections that are accepted only to be refused


class _Client:
    def __init__(self, server: "ClientServer", fd: int) -> None:
        self._server = server
        self.channels: dict[int, Channel] = {}
        self.gone, self._echoed = asyncio.Event(), asyncio.Event()
        decoder = wire.Decoder(wire.MAX_REQUEST)
        self.link = Link(asyncio.get_running_loop(), fd, decoder, self._on_frame, self._on_end)

    async def flush(self) -> None:
        """Wait until it has dealt with all that it was sent, if a checkpoint keeps its command."""
        for rank, channel in self.channels.items():
            if channel.command.key and not self.gone.is_set():
                self._echoed.clear()
                self.link.send(Kind.PING, rank)
                await self._echoed.wait()

    def _on_frame(self, kind: Kind, rank: int, payload: Payload) -> None:
        if kind is Kind.PING:
            self._echoed.set()
        elif kind in _RELAYED and rank in self.channels:
            self.channels[rank].from_client(kind, payload)
        elif self.channels:
            raise ProtocolError(f"a {kind.name} frame is out of turn")
        elif kind is Kind.RUN:
            try:
                self._run(envelope.read(bytes(payload), RunCommand))
            except VclustError as error:
                self.link.send(Kind.REFUSED, 0, codec.encode(envelope.Failure.of(0, error)))
                raise ProtocolError("its command was refused") from None

    def _run(self, request: RunCommand) -> None:
        ranks = self._server.ranks
        if not 0 < request.window <= wire.MAX_WINDOW or set(request.ranks) - ranks.keys():
            raise VclustError("the request is malformed.")
        self._server.take_room(self)
        for rank in request.ranks:
            command = ranks[rank].adapt(request.command)
            self.channels[rank] = Channel(self.link, rank, command, request.window)
            if request.is_for_all and (reason := ranks[rank].reason_to_skip):
                self.channels[rank].finish(Result(SKIPPED, 0, f"skipped, as it {reason}"))
            else:
                ranks[rank].open(self.channels[rank])

    def _on_end(self, fault: ProtocolError | None) -> None:
        for channel in self.channels.values():
            channel.abort(Result.lost("its client is gone"))
        self.gone.set()
        self._echoed.set()


class ClientServer:
    """A node agent's server for commands.

    It takes only as many clients as leave descriptors for the host's ranks and tasks.
    """

    def __init__(self, ranks: Mapping[int, Rank], slots: list[Slot], host_count: int) -> None:
        self.ranks = ranks
        self._clients: set[_Client] = set()  # those with a command
        limit = open_files_limit()
        taken = sum((_A_VM if it.is_vm else _A_HOST_RANK) + _A_TASK * it.cpus for it in slots)
        taken += min(_A_HOST * host_count, limit // 2)  # trunks, and the parts of MPI tasks
        free = limit - _OWN - taken - 3 * _PAST_THE_LIMIT
        self._most = max(free, limit // 8) // _A_CLIENT

    async def listen(self, listener: socket.socket) -> None:
        turn = asyncio.Semaphore(self._most + _PAST_THE_LIMIT)

        async def serve(connection: socket.socket) -> None:
            try:
                await self.serve(connection)
            finally:
                turn.release()

        await accept_all(listener, serve, turn)

    def take_room(self, client: _Client) -> None:
        if len(self._clients) >= self._most:
            raise too_many_clients()
        self._clients.add(client)

    async def serve(self, connection: socket.socket) -> None:
        client = _Client(self, connection.detach())
        try:
            await client.gone.wait()
        finally:
            self._clients.discard(client)
            client.link.close()

    async def flush(self) -> None:
        await asyncio.gather(*(client.flush() for client in self._clients))

    def note_ending(self) -> None:
        """From now on, a command that fails says why."""
        for client in self._clients:
            for channel in client.channels.values():
                channel.is_job_ending = True

    async def close(self, seconds: float) -> None:
        """Give clients that long to read what is left for them."""
        with ignored(TimeoutError):
            async with asyncio.timeout(seconds):
                for client in list(self._clients):
                    if client.link.outbox.pending:
                        await client.gone.wait()
        for client in self._clients:
            client.link.close()
