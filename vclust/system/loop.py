"""What asyncio lacks: background work, bounded and uninterrupted waits, and pipes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import IO, Any, TypeVar

from .debug_log import ignored

T = TypeVar("T")
_background: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """Start a task that nobody awaits. A loop alone would not keep it alive."""
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Wait for the event, but no longer than that. Return whether it has come."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def until(is_done: Callable[[], object], changed: asyncio.Event, seconds: float) -> None:
    """Wait until `is_done`, but no longer than that. It is asked again at each `changed.set()`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not is_done():
                changed.clear()
                await changed.wait()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Do `work` to its end, however often this is cancelled. The cancellation is raised then."""
    task, cancellation = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        with ignored(Exception):
            task.result()
        raise cancellation
    return task.result()


async def in_thread(work: Callable[[], T]) -> T:
    """Do the work in a thread, and wait for its end even if the caller is cancelled."""
    return await uninterrupted(asyncio.to_thread(work))


async def side_by_side(work: Sequence[Callable[[], object]]) -> None:
    """Do each in a thread, to its end. A failure is raised once all have ended."""

    async def do_all() -> None:
        for outcome in await asyncio.gather(*map(asyncio.to_thread, work), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    if work:
        await uninterrupted(do_all())


async def read_pipe(pipe: IO[bytes] | None) -> asyncio.StreamReader:
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    return reader


async def lines_of(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Whole lines of any length, without their ends, until the stream ends or breaks."""
    pieces: list[bytes] = []
    with ignored(OSError):
        while data := await reader.read(1 << 18):
            *ends, rest = data.split(b"\n")
            for end in ends:
                yield b"".join([*pieces, end])
                pieces.clear()
            pieces.append(rest)
