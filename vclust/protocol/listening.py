"""Accepts connections on an asyncio loop, within a limit on open files."""

import asyncio
import resource
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from ..model.errors import Busy
from ..system.debug_log import debug, ignored

_RETRY_SECONDS = 0.5


async def accept_all(
    listener: socket.socket,
    serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
    turn: asyncio.Semaphore | None = None,
) -> None:
    """Serve each connection in a task. Cancelling this cancels those, and waits for them.

    Each connection takes a `turn`, which `serve` gives back. Others wait in the socket's queue.
    """

    async def serve_one(connection: socket.socket) -> None:
        try:
            await serve(connection)
        except Exception as error:  # which must end no other connection
            debug("a connection failed: %r", error)
            if not isinstance(error, OSError):
                asyncio.get_running_loop().call_exception_handler({"exception": error})

    listener.setblocking(False)
    async with asyncio.TaskGroup() as tasks:
        while not turn or await turn.acquire():
            tasks.create_task(serve_one(await _accept(listener)))


async def _accept(listener: socket.socket) -> socket.socket:
    while True:
        with ignored(OSError):  # such as too many open files
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        await asyncio.sleep(_RETRY_SECONDS)


def open_files_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def too_many_clients() -> Busy:
    return Busy(
        f"the job has as many clients as its limit of {open_files_limit()} open files allows "
        "(ulimit -n).",
        "Try again when others have left.",
    )
