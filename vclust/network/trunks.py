"""Makes the trunks between one host's switches and other hosts': TLS connections, one a network.

The host that opens one names the network and itself. The other sends a byte that says whether it
has room for it.
"""

import asyncio
import encodings.idna  # noqa: F401  # now, since an import could block the network's loop
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from ..model.errors import Cause, VclustError
from ..model.hosts.placement import Endpoint
from ..protocol import tls
from ..protocol.listening import open_files_limit
from ..protocol.peer import Stream
from ..system.debug_log import debug
from ..system.loop import in_background
from .layout import Layout
from .mesh import Mesh, TrunkEnd
from .switch import MOST_READ, Switch

_OPEN_SECONDS = 30
_RETRY_SECONDS, _DETOUR_SECONDS = 1, 30  # before the next try: in the tree, and beside it
_MAX_NOTICES = 3
_TAKEN, _FULL = b"y", b"n"


class Trunks:
    """This host's trunks. Those beside the trees take at most a quarter of its open files."""

    def __init__(self, host: str, on_fault: Callable[[str], None]) -> None:
        self._host = host
        self._on_fault = on_fault
        self._meshes: dict[int, Mesh] = {}
        self._is_linked = asyncio.Event()
        self._turn = asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
        self._unreached: set[str] = set()  # of which the user has been told
        self._inbox = memoryview(bytearray(MOST_READ))  # which all trunks read into
        self.room = open_files_limit() // 4

    def add(self, switch: Switch, layout: Layout) -> None:
        """Lead from that switch to the others of its network, if this host is on it."""
        if (number := layout.number_of_host.get(self._host)) is not None:
            want = partial(self._want, switch.network)
            self._meshes[switch.network] = Mesh(switch, layout, number, want)

    async def link(self, context: tls.Context, endpoints: Mapping[str, Endpoint]) -> None:
        """Open the trees' trunks, which tries each host's port once. Raise VclustError."""
        self._context, self._endpoints = context, endpoints

        async def open_branch(network: int, host: int) -> None:
            if stream := await self._open(network, host):
                in_background(_carry(self._meshes[network], host, stream, self._inbox))

        branches = [(it, host) for it, mesh in self._meshes.items() for host in _to_try(mesh)]
        await asyncio.gather(*(open_branch(*branch) for branch in branches))
        self._is_linked.set()

    async def accept(self, stream: Stream, greeting: bytes) -> None:
        """Serve a trunk that another host has opened, until it ends."""
        network, host = map(int, greeting.split()[1:])
        mesh = self._meshes[network]
        cost = int(host not in mesh.neighbours)
        if cost > self.room:
            stream[1].write(_FULL)
            stream[1].close()
            return
        stream[1].write(_TAKEN)
        self.room -= cost
        try:
            await _carry(mesh, host, stream, self._inbox)
        finally:
            self.room += cost

    def _want(self, network: int, host: int) -> None:
        in_background(self._provide(network, host))

    async def _provide(self, network: int, host: int) -> None:
        """Open a trunk for frames that wait, and serve it until it ends."""
        await self._is_linked.wait()
        mesh = self._meshes[network]
        cost = int(host not in mesh.neighbours)
        for is_last in (False, True):  # a busy host can miss the deadline of one handshake
            try:
                if mesh.is_joined(host) or await self._open_and_carry(network, host, cost):
                    break
            except VclustError as error:
                if is_last:
                    self._report(mesh, host, error)
            mesh.give_up(host)
        else:
            await asyncio.sleep(_DETOUR_SECONDS if cost else _RETRY_SECONDS)
        mesh.ask_again(host)

    async def _open_and_carry(self, network: int, host: int, cost: int) -> bool:
        """Return False at once if either host has no room, and else True when it has ended."""
        if cost > self.room:
            return False
        self.room -= cost
        try:
            if stream := await self._open(network, host):
                await _carry(self._meshes[network], host, stream, self._inbox)
            return bool(stream)
        finally:
            self.room += cost

    def _report(self, mesh: Mesh, host: int, error: VclustError) -> None:
        name = mesh.layout.hosts[host]
        if name not in self._unreached and len(self._unreached) < _MAX_NOTICES:
            self._unreached.add(name)
            fate = "are lost" if host in mesh.neighbours else "take a detour through other hosts"
            self._on_fault(f"on {self._host}, {error.message} Meanwhile its frames {fate}")

    async def _open(self, network: int, host: int) -> Stream | None:
        """Return None if that host has no room."""
        mesh = self._meshes[network]
        peer = self._endpoints[mesh.layout.hosts[host]]
        address, port = peer.trunk_address or peer.address, peer.trunk_port
        greeting = tls.Purpose.TRUNK % (network, mesh.host)
        try:
            async with self._turn:
                stream = await tls.connect(self._context, address, port, greeting, _OPEN_SECONDS)
        except (OSError, UnicodeError) as error:
            raise VclustError(
                f"the private network cannot reach {peer.host} ({error}).",
                "The job's hosts must take TCP connections from one another, at the ports of "
                "`port-range` in config.yaml if that is set.",
                Cause.HOST,
            ) from None
        try:
            if await asyncio.wait_for(stream[0].read(1), _OPEN_SECONDS) == _TAKEN:
                return stream
        except OSError as error:
            debug("%s has not taken a trunk: %r", peer.host, error)
        stream[1].close()
        return None


def _to_try(mesh: Mesh) -> Iterable[int]:
    """Each host's port is tried by its parent, and the root's by its first child."""
    children = mesh.layout.children(mesh.host)
    return [0, *children] if mesh.host == 1 else children


class _Receiver(asyncio.BufferedProtocol):
    """Hands a connection's bytes to the switch as they come, with no task between."""

    def __init__(self, transport: asyncio.WriteTransport, end: TrunkEnd, inbox: memoryview) -> None:
        self._transport, self._end, self._inbox = transport, end, inbox
        self.ended = asyncio.Event()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox[: self._end.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._end.feed(self._inbox[:nbytes]):
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


async def _carry(mesh: Mesh, host: int, stream: Stream, inbox: memoryview) -> None:
    """Make the connection a part of the mesh, until it ends."""
    reader, transport = stream[0], stream[1].transport
    if reader.exception() or transport.is_closing():
        return
    reader.feed_eof()
    early = await reader.read()  # what it has already, so this does not wait
    end = mesh.join(host, transport)
    try:
        transport.set_protocol(receiver := _Receiver(transport, end, inbox))
        if end.feed(early):
            await receiver.ended.wait()
    finally:
        mesh.leave(end)
        transport.abort()
