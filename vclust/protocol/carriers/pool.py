"""Connects to any number of hosts through carriers, with one open file for each carrier."""

import asyncio
import itertools
import resource
import socket
from pathlib import Path

from ...model.hosts.placement import Endpoint
from ...system import codec, spawn
from ...system.debug_log import ignored
from ...system.loop import in_background
from ..peer import Stream
from .packets import Destination, Kind, received, send

_OWN_FILES = 32  # of a carrier
_ENDED = "the process here that carried its connection has ended"
_Answer = tuple[Kind, bytes]


class CarrierPool:
    """It is for one connection to each host at a time."""

    def __init__(self, job_dir: Path) -> None:
        self._job_dir = job_dir
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
        self._share = max(most - _OWN_FILES, most // 2)  # of the hosts, for each carrier
        self._order: dict[str, int] = {}
        self._carriers: dict[int, _Carrier] = {}
        self._starting = asyncio.Lock()
        self._is_closed = False

    async def connect(self, endpoint: Endpoint, greeting: bytes) -> Stream:
        """As `tls.connect`. A carrier that has ended is replaced."""
        index = self._order.setdefault(endpoint.host, len(self._order)) // self._share
        async with self._starting:
            if self._is_closed:
                raise OSError("its connections have been closed")
            if not (carrier := self._carriers.get(index)) or carrier.has_ended:
                carrier = self._carriers[index] = _Carrier(await self._start())
        return await carrier.connect(Destination(endpoint.address, endpoint.port, greeting))

    async def close(self) -> None:
        async with self._starting:
            self._is_closed = True
            for carrier in self._carriers.values():
                carrier.close()

    async def _start(self) -> Stream:
        argv = [*spawn.module("vclust.protocol.carriers"), str(self._job_dir)]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            spawn.reap_later(spawn.start(argv, stdin=theirs.fileno(), session=True))
            return await asyncio.open_unix_connection(sock=ours.dup(), limit=1 << 20)


class _Carried(asyncio.Transport):
    """One connection, as its user sees it."""

    def __init__(self, carrier: asyncio.StreamWriter, number: int) -> None:
        super().__init__()
        self._carrier, self._number = carrier, number
        self._is_closing = False
        self.answer: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self.reader = asyncio.StreamReader()
        self.protocol = asyncio.StreamReaderProtocol(self.reader)

    def write(self, data: "bytes | bytearray | memoryview") -> None:
        if not self._is_closing:
            send(self._carrier, Kind.DATA, self._number, bytes(data))

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if not self._is_closing:
            send(self._carrier, Kind.CLOSE, self._number)
            self._is_closing = True
            self.protocol.connection_lost(None)

    def hear(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.DATA:
            if not self._is_closing:
                self.reader.feed_data(payload)
        elif not self.answer.done():
            self.answer.set_result((kind, payload))
        else:  # it has ended, or its opener has given up
            self.close()


class _Carrier:
    def __init__(self, stream: Stream) -> None:
        self._reader, self._writer = stream
        self._numbers = itertools.count()
        self._connections: dict[int, _Carried] = {}
        self.has_ended = False
        in_background(self._listen())

    async def connect(self, destination: Destination) -> Stream:
        number = next(self._numbers)
        it = self._connections[number] = _Carried(self._writer, number)
        send(self._writer, Kind.OPEN, number, codec.encode(destination))
        kind, cause = await it.answer
        if kind is not Kind.OPENED:
            raise (ConnectionRefusedError if kind is Kind.REFUSED else OSError)(cause.decode())
        loop = asyncio.get_running_loop()
        return it.reader, asyncio.StreamWriter(it, it.protocol, it.reader, loop)

    def close(self) -> None:
        with ignored(OSError):  # a fork may have a copy
            self._writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self._writer.close()

    async def _listen(self) -> None:
        async for kind, number, payload in received(self._reader):
            self._connections[number].hear(kind, payload)
            if kind not in (Kind.OPENED, Kind.DATA):
                del self._connections[number]
        self.has_ended = True
        self._writer.close()
        while self._connections:
            it = self._connections.popitem()[1]
            it.reader.set_exception(OSError(_ENDED))
            it.hear(Kind.FAILED, _ENDED.encode())
