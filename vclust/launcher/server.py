"""Where clients call the launcher: a Unix socket and, if the job has other hosts, a TLS port."""

import asyncio
import socket
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..model import lifecycle
from ..model.hosts.placement import Endpoint
from ..protocol import calls, key_calls, tls
from ..protocol.inspection_calls import DumpMemory, InspectionCalls
from ..protocol.listening import accept_all, open_files_limit, too_many_clients
from ..protocol.net_calls import NetCalls
from ..protocol.peer import Peer, SendUpdate, Stream
from ..protocol.task_calls import TaskCalls, WatchAlso
from ..protocol.usage_calls import MeasureUsage
from ..protocol.vm_calls import PowerCalls, SnapshotCalls
from ..system.debug_log import ignored
from ..system.directories import host_name
from ..system.loop import within
from .faults import power
from .links import most_own_links

if TYPE_CHECKING:
    from ..tasks.client_session import ClientSession
    from .cluster import Cluster
    from .faults.snapshots import Snapshots
    from .keys import KeyServer

_Relayed = calls.RankCalls | InspectionCalls | MeasureUsage
_Breaking = NetCalls | PowerCalls | SnapshotCalls
Calls = calls.FollowStart | calls.Checkpoint | _Relayed | TaskCalls | key_calls.KeyCalls | _Breaking
Notes = calls.EndJob | calls.Heard | WatchAlso

_OWN_FILES = 64
_PAST_THE_LIMIT = 16  # connections that can only cancel the job, or be refused
_REFUSAL_SECONDS = 2
_HEARD_SECONDS = 10
_DOING = {
    calls.Reset: "resetting",
    calls.SaveDisk: "saving",
    DumpMemory: "dumping",
    calls.StartService: "starting the service",
    calls.ListServices: "listing services",
    calls.StopServices: "stopping services",
}


class Server:
    def __init__(self, cluster: "Cluster") -> None:
        self.cluster = cluster
        self._keys: KeyServer | None = None
        self._listener = listener = cluster.allocation.listener
        self._client_count = 0
        self._turn = asyncio.Semaphore(_PAST_THE_LIMIT)
        self._accepting = [
            asyncio.create_task(accept_all(listener, self._serve_socket, self._turn))
        ]

    @property
    def keys(self) -> "KeyServer":
        from .keys import KeyServer

        self._keys = self._keys or KeyServer(self.cluster.job, self.cluster.allocation.open_store)
        return self._keys

    @cached_property
    def snapshots(self) -> "Snapshots":
        from .faults.snapshots import Snapshots

        return Snapshots(self.cluster)

    async def open_port(self, agents: list[Endpoint]) -> None:
        """Listen for clients on other hosts, who find the port in the job directory."""
        directory, ports = self.cluster.allocation.directory, self.cluster.allocation.ports
        if agents[0].port:
            context = await asyncio.to_thread(tls.context, directory.path, server=True)
            listener, address = tls.listen(ports), await asyncio.to_thread(_own_address, agents)
            port = listener.getsockname()[1]
            work = tls.accept_all(listener, context, self._serve_tls)
            self._accepting.append(asyncio.create_task(work))
            endpoint = Endpoint(host_name(), host_name(), address, port, "")
            await asyncio.to_thread(directory.write_launcher, endpoint)

    async def close(self, seconds: float) -> None:
        """Hang up on every client, and wait that long for what they have begun to be undone."""
        for task in self._accepting:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(self._accepting, timeout=seconds)
        if keys := self._keys:
            self._keys = None
            await keys.close()
        with ignored(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
            while True:  # or those in its queue would wait until the job's release
                self._listener.accept()[0].close()

    async def _serve_socket(self, connection: socket.socket) -> None:
        await self._serve(await asyncio.open_unix_connection(sock=connection))

    async def _serve_tls(self, stream: Stream, purpose: bytes) -> None:
        await self._turn.acquire()
        await self._serve(stream)

    async def _serve(self, stream: Stream) -> None:
        try:
            links = min(self.cluster.placement.host_count, most_own_links())
            room = open_files_limit() - _OWN_FILES - _PAST_THE_LIMIT - links
            if self._client_count >= max(room, 4):
                await _Unadmitted(stream, self).serve()
                return
        finally:
            self._turn.release()
        self._client_count += 1
        try:
            await _Client(stream, self).serve()
        finally:
            self._client_count -= 1


class _Client(Peer):
    calls, notes = Calls, Notes

    def __init__(self, stream: Stream, server: Server) -> None:
        super().__init__(stream, "a client")
        self._server = server
        self._cluster = server.cluster
        self._has_heard = asyncio.Event()
        self._tasks: ClientSession | None = None

    async def answer(self, call: Calls, send_update: SendUpdate) -> object:
        async def on_saved(size: int, is_unfinished: bool) -> None:
            send_update(calls.Saved(size, is_unfinished))
            await within(_HEARD_SECONDS, self._has_heard)

        cluster, reporter = self._cluster, calls.Forwarder(send_update)
        match call:
            case calls.FollowStart():
                await cluster.follow_start(send_update)
            case calls.Checkpoint():
                from .checkpoints.writer import shared_directory

                directory = await asyncio.to_thread(shared_directory, call.witness)
                save = cluster.saving.checkpoint
                await save(directory, call.goes_on, reporter, on_saved, call.is_new, call.is_inside)
            case _ if isinstance(call, NetCalls):
                return await cluster.net.answer(call, send_update)
            case _ if isinstance(call, PowerCalls):
                return await power.answer(cluster, call, reporter)
            case _ if isinstance(call, SnapshotCalls):
                return await self._server.snapshots.answer(call, reporter)
            case calls.RankCall():
                relayed: calls.RankCall[Any] = call
                return await cluster.links.ask(relayed, _DOING.get(type(call), "working"), reporter)
            case _ if isinstance(call, key_calls.KeyCalls):
                return await self._server.keys.answer(call)
            case _:
                return await self._task_session().answer(call, send_update)
        return None

    def hear(self, note: Notes) -> None:
        match note:
            case calls.EndJob():
                self._cluster.on_end(lifecycle.CANCELLED)
            case calls.Heard():
                self._has_heard.set()
            case WatchAlso(ids):
                self._task_session().watch(ids)

    def _task_session(self) -> "ClientSession":
        self._tasks = self._tasks or self._cluster.task_server().open_session(self.drain)
        return self._tasks


class _Unadmitted(_Client):
    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_REFUSAL_SECONDS, self.refuse, too_many_clients())
        try:
            await super().serve()
        finally:
            timer.cancel()

    async def answer(self, call: Calls, send_update: SendUpdate) -> None:
        self.refuse(too_many_clients())


def _own_address(agents: list[Endpoint]) -> str:
    """The address that the agents' hosts have for this one. Its name may resolve to another."""
    for agent in agents:
        if agent.hostname == host_name():
            return agent.address
    with ignored(OSError, UnicodeError):
        family, kind, _, _, far = socket.getaddrinfo(agents[0].address, 1, 0, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(far)  # which only chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    return host_name()
