"""Relays between clients and the ranks of this host."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ..guest import wire
from ..guest.command import Command, Result
from ..guest.link import Link
from ..guest.wire import Kind, Payload, ProtocolError
from .commands.channel import Channel
from .descriptor_budget import COMMAND, Room
from .rank import Node, Rank

if TYPE_CHECKING:
    from .diversions import Diversions
    from .operations import Operations

_RETRY_SECONDS = 0.5
_RELAYED = frozenset(
    {Kind.STDIN, Kind.STDIN_END, Kind.CREDIT, Kind.SIGNAL, Kind.RESIZE, Kind.CLOSE, Kind.STOP}
)


class _Client:
    def __init__(self, server: "ClientServer", fd: int) -> None:
        self._server = server
        self._channels: dict[int, Channel] = {}
        self.operations: Operations | None = None
        self.has_room = False
        decoder = wire.Decoder(wire.MAX_REQUEST)
        self.link = Link(asyncio.get_running_loop(), fd, decoder, self._on_frame, self._on_end)

    def _on_frame(self, kind: Kind, rank: int, payload: Payload) -> None:
        if kind in _RELAYED and rank in self._channels:
            self._channels[rank].from_client(kind, payload)
        elif kind in (Kind.RUN, Kind.CALL) and not self._server.make_room(self):
            self._refuse(self._server.room.refusal)
            self.link.close()
            self._server.forget(self)
        elif kind is Kind.RUN and not self._channels:
            self._run(payload)
        elif self._channels:
            raise ProtocolError(f"a {kind.name} frame is out of turn")
        elif kind is Kind.CALL:
            self.operations = self.operations or self._server.start_operations(self.link)
            self.operations.submit(wire.decode(payload))
        elif kind is Kind.DIVERT and not self.operations:
            self._server.forget(self)
            self._server.diversions.admit(self.link.detach(), wire.decode(payload))

    def _run(self, payload: Payload) -> None:
        request, ranks = wire.decode(payload), self._server.ranks
        if request.get("version") != wire.VERSION:
            self._refuse(wire.OTHER_RELEASE)
        elif not 0 < request["window"] <= wire.MAX_WINDOW or set(request["ranks"]) - ranks.keys():
            self._refuse("the request is malformed.")
        else:
            command = Command.from_json(request["command"])
            for rank in request["ranks"]:
                channel = Channel(self.link, rank, ranks[rank].adapt(command), request["window"])
                self._channels[rank] = channel
                ranks[rank].open(channel)

    def note_ending(self) -> None:
        for channel in self._channels.values():
            channel.is_job_ending = True

    def _refuse(self, reason: str) -> None:
        self.link.send(Kind.REFUSED, 0, wire.encode({"reason": reason}))

    def _on_end(self, fault: ProtocolError | None) -> None:
        for channel in self._channels.values():
            channel.abort(Result.lost("its client is gone"))
        if self.operations:
            self.operations.abandon()
        self._server.forget(self)


class ClientServer:
    def __init__(
        self, listener: socket.socket, node: Node, ranks: Mapping[int, Rank], here: Sequence[int]
    ) -> None:
        """`ranks` is still to be filled with those that are `here`."""
        self._node = node
        self._operations: set[Operations] = set()
        self.ranks = ranks
        self._listener = listener
        self._clients: set[_Client] = set()
        self._left = asyncio.Event()
        slots, hosts = node.placement.slots, node.placement.hosts
        self.room = Room([slots[rank] for rank in here], len(hosts), bool(node.job.job_dir))
        self.room.on_change = self._listen
        self._is_listening = False
        listener.setblocking(False)
        self._listen()

    def admit(self, fd: int) -> None:
        self._clients.add(_Client(self, fd))
        self.room.note_undecided(1)

    def make_room(self, client: _Client) -> bool:
        if not client.has_room and self.room.take(COMMAND):
            client.has_room = True
            self.room.note_undecided(-1)
        return client.has_room

    @cached_property
    def diversions(self) -> "Diversions":
        from .diversions import Diversions

        return Diversions(self._node, self.ranks, self.room)

    def start_operations(self, link: Link) -> "Operations":
        from .operations import Operations

        operations = Operations(self._node, self.ranks, link)
        self._operations.add(operations)
        operations.task.add_done_callback(lambda _: self._operations.discard(operations))
        return operations

    def note_ending(self) -> None:
        """From now on, a command that fails says why."""
        for client in self._clients:
            client.note_ending()

    async def end_operations(self, seconds: float) -> None:
        for operations in self._operations:
            operations.abandon()
        if self._operations:
            await asyncio.wait([it.task for it in self._operations], timeout=seconds)

    def forget(self, client: _Client) -> None:
        self._clients.discard(client)
        if client.has_room:
            self.room.give_back(COMMAND)
        else:
            self.room.note_undecided(-1)
        self._left.set()

    async def close(self, seconds: float) -> None:
        """Give clients that long to read what is left for them."""
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(client.link.outbox.pending for client in self._clients):
                    self._left.clear()
                    await self._left.wait()
        for client in self._clients:
            client.link.close()

    def _accept(self) -> None:
        try:
            self.admit(self._listener.accept()[0].detach())
        except BlockingIOError:
            return
        except OSError:  # such as too many open files, which trying again at once will not cure
            self._listen(is_wanted=False)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._listen)

    def _listen(self, is_wanted: bool = True) -> None:
        """Clients wait in the socket's queue meanwhile."""
        is_wanted = is_wanted and self.room.is_open
        if is_wanted != self._is_listening and self._listener.fileno() >= 0:
            self._is_listening = is_wanted
            if is_wanted:
                asyncio.get_running_loop().add_reader(self._listener, self._accept)
            else:
                asyncio.get_running_loop().remove_reader(self._listener)
