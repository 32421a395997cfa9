"""The launcher's direct way to node agents, for when a slurmstepd is killed or stopped.

Only a refused connection proves that an agent has gone. Silence gets a notice, and ends nothing.
"""

import asyncio
import resource
from collections.abc import Callable, Sequence
from pathlib import Path

from ..jobs.directory import Endpoint
from ..system import sockets, tls
from ..system.debug_log import ignored

_PAUSE_SECONDS = 2  # in which the scheduler can give a better account


def watch(
    job_dir: Path,
    endpoints: Sequence[Endpoint],
    on_silent: Callable[[str], None],
    on_gone: Callable[[str], None],
) -> None:
    """Return when an agent has gone. Both callbacks get its host."""

    async def follow(context: tls.Context, peer: Endpoint) -> str:
        has_answered = is_silent = False
        while True:
            try:
                stream = await tls.connect(
                    context, peer.address, peer.port, sockets.line(watch=True)
                )
            except OSError as error:
                # Before its first answer, a firewall may be what refuses.
                if has_answered and isinstance(error, ConnectionRefusedError):
                    return peer.host
                if has_answered and not is_silent:
                    on_silent(peer.host)
                is_silent = True
                await asyncio.sleep(10 * _PAUSE_SECONDS)
            else:
                has_answered, is_silent = True, False
                await tls.hold(stream)
                await asyncio.sleep(_PAUSE_SECONDS)

    async def follow_all() -> None:
        context = tls.context(job_dir, server=False)
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # the job's commands inherit it
        tasks = [asyncio.create_task(follow(context, peer)) for peer in endpoints[:room]]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        on_gone(done.pop().result())

    with ignored(OSError):  # the job has ended, and its key is gone
        asyncio.run(follow_all())


def dismiss(job_dir: Path, endpoints: Sequence[Endpoint]) -> None:
    """Tell the agents to end, as the end of their stdin would."""

    async def tell(context: tls.Context, peer: Endpoint, turn: asyncio.Semaphore) -> None:
        with ignored(OSError):  # most have gone already
            async with turn:
                greeting = sockets.line(end=True)
                _, writer = await tls.connect(context, peer.address, peer.port, greeting)
                writer.transport.abort()

    async def tell_all() -> None:
        context, turn = tls.context(job_dir, server=False), asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
        await asyncio.gather(*(tell(context, peer, turn) for peer in endpoints))

    with ignored(OSError):
        asyncio.run(tell_all())
