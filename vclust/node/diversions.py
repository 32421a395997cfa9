"""Connections that leave the framed protocol, to serve the task queue.

The queue is in the launcher, which listens on no port. So a client waits here, and the launcher,
told of it, calls back.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Mapping

from ..system import sockets, tls
from ..system.debug_log import ignored
from .commands.runner import Runner
from .descriptor_budget import Room
from .rank import Node, Rank

_CALL_BACK_SECONDS = 60


class Diversions:
    def __init__(self, node: Node, ranks: Mapping[int, Rank], room: Room) -> None:
        self._room = room
        self._node = node
        self._ranks = ranks
        self._runner = Runner(node, ranks)
        self._tickets = itertools.count(1)
        self._waiting: dict[int, int] = {}
        self._splices: set[asyncio.Task[None]] = set()

    def admit(self, fd: int, purpose: sockets.Message) -> None:
        if purpose["to"] == "tasks":
            self._runner.connect(fd, purpose["epoch"])
        elif purpose["to"] == "queue" and not self._room.take(self._room.queue_client):
            _refuse(fd, self._room.refusal)
        elif purpose["to"] == "queue":
            self._waiting[ticket := next(self._tickets)] = fd
            asyncio.get_running_loop().call_later(_CALL_BACK_SECONDS, self._dismiss, ticket)
            self._node.tell(event="caller", rank=min(self._ranks), ticket=ticket)
        elif purpose["to"] == "caller" and purpose["busy"]:
            self._dismiss(purpose["ticket"], purpose["busy"])
            os.close(fd)
        elif purpose["to"] == "caller" and purpose["ticket"] in self._waiting:
            splice = asyncio.create_task(_splice(self._waiting.pop(purpose["ticket"]), fd))
            self._splices.add(splice)
            splice.add_done_callback(self._splices.discard)
            splice.add_done_callback(lambda _: self._room.give_back(self._room.queue_client))
        else:
            os.close(fd)

    def _dismiss(self, ticket: int, refusal: str = "") -> None:
        if ticket in self._waiting:
            _refuse(self._waiting.pop(ticket), refusal)
            self._room.give_back(self._room.queue_client)


def _refuse(client: int, reason: str) -> None:
    with ignored(OSError):
        if reason:
            os.write(client, sockets.line(busy=reason))
    os.close(client)


async def _splice(client: int, queue: int) -> None:
    with ignored(OSError):
        stream = await asyncio.open_unix_connection(sock=socket.socket(fileno=client))
        stream[1].write(sockets.line())  # it may speak now
        await tls.relay(stream, socket.socket(fileno=queue))
