"""Doing one step of an operation in all of a host's VMs."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from typing import Any, TypeVar

from ..images.blobs import Progress
from ..model.errors import VclustError
from ..protocol.envelope import Working
from ..protocol.peer import SendUpdate

T = TypeVar("T")

AT_ONCE = 4
_PROGRESS_SECONDS = 0.5


async def reserve_all(
    held: AsyncExitStack, blocks: Sequence[AbstractAsyncContextManager[None]]
) -> None:
    """Enter each block. When `held` closes, they are all left at once."""
    exits = [AsyncExitStack() for _ in blocks]
    held.push_async_callback(lambda: each((it.aclose() for it in exits), len(exits)))
    for stack, block in zip(exits, blocks, strict=True):
        await stack.enter_async_context(block)


async def writing(
    work: Coroutine[Any, Any, T], directory: str, progress: Progress, send_update: SendUpdate
) -> T:
    """Report how much `work` has written. If this is cancelled, its threads stop too."""
    task = asyncio.create_task(work)
    try:
        send_update(Working(measure=progress.measure()))
        while not task.done():
            await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
            send_update(Working(measure=progress.measure()))
        return task.result()
    except OSError as error:
        raise VclustError(f"cannot write {directory}: {error.strerror or error}.") from None
    finally:
        if task.cancel():
            progress.abandoned.set()
            await asyncio.gather(task, return_exceptions=True)


async def each(work: Iterable[Coroutine[Any, Any, T]], at_once: int = AT_ONCE) -> list[T]:
    """Do all of the work, a few at a time. None of it runs on after this returns or raises."""
    turn, results = asyncio.Semaphore(at_once), []

    async def in_turn(one: Coroutine[Any, Any, T]) -> T:
        with closing(one):
            async with turn:
                return await one

    for result in await asyncio.gather(*map(in_turn, work), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
