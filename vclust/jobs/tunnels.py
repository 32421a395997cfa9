"""A client's connections to other hosts. One thread carries them all."""

import asyncio
import resource
import signal
import socket
import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from ..model.placement import Endpoint
from ..protocol import tls


def open_tunnels(
    job_dir: Path, endpoints: Sequence[Endpoint], purpose: bytes
) -> list[socket.socket | str]:
    """Return for each endpoint a plain socket, or why the host cannot be reached."""
    context = tls.context(job_dir, server=False)
    least, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := 6 * len(endpoints)) > least:  # three each, and as many for all else
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), most))
    results = [Future[socket.socket | str]() for _ in endpoints]

    async def carry_all() -> None:
        turn = asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
        pairs = zip(endpoints, results, strict=True)
        await asyncio.gather(*(_carry(context, turn, purpose, *pair) for pair in pairs))

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            asyncio.run(carry_all())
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


def _close(result: "Future[socket.socket | str]") -> None:
    if not result.exception() and isinstance(tunnel := result.result(), socket.socket):
        tunnel.close()


async def _carry(
    context: ssl.SSLContext,
    turn: asyncio.Semaphore,
    purpose: bytes,
    endpoint: Endpoint,
    result: "Future[socket.socket | str]",
) -> None:
    try:
        async with turn:
            far = await tls.connect(context, endpoint.address, endpoint.port, purpose)
        ours, theirs = socket.socketpair()
    except (OSError, UnicodeError) as error:
        result.set_result(f"is on {endpoint.host}, which cannot be reached ({error})")
        return
    result.set_result(theirs)
    await tls.relay(far, ours)
