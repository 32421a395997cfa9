"""A client's connections to other hosts. One thread carries them all."""

import asyncio
import resource
import signal
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..model.hosts.placement import Endpoint
from ..protocol import tls

Pending = Future[socket.socket | str]
_FILES_FOR_A_HOST = 6  # three, and as many for all else


def has_files_for(host_count: int) -> bool:
    return _FILES_FOR_A_HOST * host_count <= resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def out_of_reach(endpoint: Endpoint, error: Exception) -> str:
    return f"is on {endpoint.host}, which cannot be reached ({error})"


def open_tunnels(
    job_dir: Path, endpoints: Sequence[Endpoint], purpose: bytes
) -> list[socket.socket | str]:
    """Return for each endpoint a plain socket, or why the host cannot be reached."""
    context = tls.context(job_dir, server=False)
    least, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := _FILES_FOR_A_HOST * len(endpoints)) > least:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), most))

    async def carry_all(results: Sequence[Pending]) -> None:
        turn = asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
        pairs = zip(endpoints, results, strict=True)
        await asyncio.gather(*(_carry(context, turn, purpose, *pair) for pair in pairs))

    return on_own_thread(len(endpoints), carry_all)


def on_own_thread(
    count: int, carry: Callable[[Sequence[Pending]], Coroutine[Any, Any, None]]
) -> list[socket.socket | str]:
    """Run `carry` to its end, and return as soon as it has set that many results."""
    results = [Pending() for _ in range(count)]

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            asyncio.run(carry(results))
        except (OSError, RuntimeError) as error:  # it has no descriptor or thread to spare
            for result in (it for it in results if not it.done()):
                result.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        return [result.result() for result in results]
    except BaseException:
        for result in results:
            result.add_done_callback(_close)
        raise


def _close(result: Pending) -> None:
    if not result.exception() and isinstance(tunnel := result.result(), socket.socket):
        tunnel.close()


async def _carry(
    context: ssl.SSLContext,
    turn: asyncio.Semaphore,
    purpose: bytes,
    endpoint: Endpoint,
    result: Pending,
) -> None:
    try:
        async with turn:
            far = await tls.connect(context, endpoint.address, endpoint.port, purpose)
        ours, theirs = socket.socketpair()
    except (OSError, UnicodeError) as error:
        result.set_result(out_of_reach(endpoint, error))
        return
    result.set_result(theirs)
    await tls.relay(far, ours)
