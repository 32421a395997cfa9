"""A node agent's end of a launcher's connection. When that ends, what is unfinished is undone."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from ..protocol import calls
from ..protocol.inspection_calls import InspectionCalls
from ..protocol.net_calls import HostNetCalls
from ..protocol.peer import Peer, SendUpdate, Stream
from ..protocol.usage_calls import MeasureUsage
from ..protocol.vm_calls import PowerCalls
from . import messages
from .clients import ClientServer
from .rank import Node, Rank

if TYPE_CHECKING:
    from ..network.forwarder import Forwarder
    from .commands.runner import Runner
    from .operations import Operations
    from .vm.snapshots.snapshot import VmSnapshot

_ToLookOn = HostNetCalls | InspectionCalls | MeasureUsage
_ToSave = messages.MeasureVms | messages.CheckpointSteps | messages.SnapshotSteps
Calls = calls.RankCalls | PowerCalls | _ToSave | _ToLookOn
Notes = messages.AdoptTasks | messages.StartTask | messages.StopTasks | messages.EndAgent


class ControlServer:
    """A node agent's server for its launcher.

    Most jobs make no call and run no task, so the code for those is imported late.
    """

    def __init__(
        self,
        node: Node,
        ranks: Mapping[int, Rank],
        clients: ClientServer,
        on_end: Callable[[], None],
    ) -> None:
        self.node = node
        self.ranks = ranks
        self.clients = clients
        self.on_end = on_end
        self.network: Forwarder | None = None  # if the job has VMs
        self.snapshots: dict[int, dict[int, VmSnapshot]] = {}  # by their numbers, and by rank
        self._connections: dict[_Connection, asyncio.Event] = {}

    @cached_property
    def runner(self) -> "Runner":
        from .commands.runner import Runner

        return Runner(self.node, self.ranks)

    async def serve(self, stream: Stream) -> None:
        connection = _Connection(stream, self)
        self._connections[connection] = asyncio.Event()
        try:
            await connection.serve()
            if connection.operations:
                await connection.operations.close()
        finally:
            self._connections.pop(connection).set()

    async def serve_socket(self, connection: socket.socket) -> None:
        await self.serve(await asyncio.open_unix_connection(sock=connection))

    async def hang_up(self, seconds: float) -> None:
        """Wait that long for what is unfinished to be undone."""
        for connection in self._connections:
            connection.close()
        if ends := [asyncio.create_task(it.wait()) for it in self._connections.values()]:
            await asyncio.wait(ends, timeout=seconds)


class _Connection(Peer):
    calls, notes = Calls, Notes

    def __init__(self, stream: Stream, server: ControlServer) -> None:
        super().__init__(stream, "the launcher")
        self._server = server
        self.operations: Operations | None = None

    async def answer(self, call: Calls, send_update: SendUpdate) -> object:
        from .operations import Operations

        self.operations = self.operations or Operations(self._server)
        return await self.operations.carry_out(call, send_update)

    def hear(self, note: Notes) -> None:
        match note:
            case messages.StartTask():
                self._server.runner.start(note)
            case messages.StopTasks(runs):
                self._server.runner.stop(runs)
            case messages.AdoptTasks(epoch):
                self._server.runner.adopt(self, epoch)
            case messages.EndAgent():
                self._server.on_end()
