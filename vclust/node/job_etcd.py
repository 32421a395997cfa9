"""Keeps a job's own etcd running on its first host."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager

from ..keystore.server.process import Server, ServerExited
from ..model.errors import VclustError
from ..model.units import PortRange
from ..protocol import tls
from ..system.debug_log import ignored

_TRIES = 3  # another process can take a free port before etcd does
_MOST_FAILURES = 20
Start = Callable[[int], AbstractContextManager[Server]]  # takes the port


@asynccontextmanager
async def running(start: Start, ports: PortRange | None) -> AsyncIterator[int]:
    """Yield etcd's port once it is ready."""
    for left in reversed(range(_TRIES)):
        with tls.listen(ports) as probe:
            port = probe.getsockname()[1]
        ready = asyncio.get_running_loop().create_future()
        life = asyncio.create_task(_keep(start, port, ready))
        try:
            await asyncio.wait([ready, life], return_when=asyncio.FIRST_COMPLETED)
            if ready.done():
                yield port
                return
            if not left or not isinstance(life.exception(), ServerExited):
                life.result()
        finally:
            life.cancel()
            await asyncio.wait([life])


async def _keep(start: Start, port: int, ready: "asyncio.Future[None]") -> None:
    """Start etcd again whenever it exits. No Go program can be kept from a scheduler's signals."""
    await _run(start, port, lambda: ready.set_result(None))
    failures = 0  # the next signal can end it as it starts
    while failures < _MOST_FAILURES:  # after that, the job goes on without it
        failures += 1
        with ignored(VclustError, OSError):
            await _run(start, port, lambda: None)
            failures = 0
        await asyncio.sleep(failures / 10)


async def _run(start: Start, port: int, on_ready: Callable[[], None]) -> None:
    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    with start(port) as server:
        await asyncio.to_thread(server.await_ready)
        on_ready()
        loop.add_reader(server.gone, gone.set)
        try:
            await gone.wait()
        finally:
            loop.remove_reader(server.gone)
