"""Makes one socket of a command's connections to many hosts, for a client with few open files."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..guest import wire
from ..guest.command import Result
from ..guest.wire import Kind
from ..model.hosts.placement import Endpoint
from ..protocol.carriers.pool import CarrierPool
from ..protocol.peer import Stream
from ..protocol.streams import CommandEnded
from ..protocol.tls import Purpose
from ..system import codec
from ..system.debug_log import ignored
from .routes import LOST_WITH_AGENT
from .tunnels import Pending, on_own_thread, out_of_reach


def open_bundle(job_dir: Path, ranks: Mapping[Endpoint, list[int]]) -> list[socket.socket | str]:
    """Return for each endpoint the one socket, or why the host cannot be reached.

    A frame goes to the host of its channel's rank.
    """
    return on_own_thread(len(ranks), lambda results: _carry(CarrierPool(job_dir), ranks, results))


async def _carry(
    pool: CarrierPool, ranks: Mapping[Endpoint, list[int]], results: Sequence[Pending]
) -> None:
    writers: dict[int, asyncio.StreamWriter] = {}
    copies = []

    async def reach(endpoint: Endpoint, result: Pending) -> None:
        try:
            far = await pool.connect(endpoint, Purpose.STREAMS)
        except OSError as error:
            result.set_result(out_of_reach(endpoint, error))
        else:
            writers.update(dict.fromkeys(ranks[endpoint], far[1]))
            copies.append(asyncio.create_task(_to_client(far, {*ranks[endpoint]}, client)))

    ours, theirs = socket.socketpair()
    reader, client = await asyncio.open_unix_connection(sock=ours)
    try:
        await asyncio.gather(*map(reach, ranks, results))
        if not writers:
            theirs.close()
        for result in (it for it in results if not it.done()):
            result.set_result(theirs)
        decoder = wire.Decoder(wire.MAX_REQUEST)
        with ignored(OSError):
            while data := await reader.read(wire.CHUNK):
                for kind, rank, payload in decoder.feed(memoryview(data)):
                    writers[rank].write(wire.frame(kind, rank, bytes(payload)))
    finally:
        client.close()
        await pool.close()
        await asyncio.gather(*copies)


async def _to_client(far: Stream, unfinished: set[int], client: asyncio.StreamWriter) -> None:
    """Pass on whole frames, which their windows bound. A host that goes has its ranks lost."""

    def send(kind: Kind, rank: int, payload: bytes) -> None:
        if not client.is_closing():
            client.write(wire.frame(kind, rank, payload))

    decoder, loss = wire.Decoder(wire.MAX_REPLY), LOST_WITH_AGENT
    try:
        while data := await far[0].read(wire.CHUNK):
            for kind, rank, payload in decoder.feed(memoryview(data)):
                send(kind, rank, bytes(payload))
                if kind is Kind.RESULT:
                    unfinished.discard(rank)
    except (OSError, wire.ProtocolError) as error:
        loss = Result.lost(f"is out of reach, as {error}")
    for rank in unfinished:
        send(Kind.RESULT, rank, codec.encode(CommandEnded(loss)))
