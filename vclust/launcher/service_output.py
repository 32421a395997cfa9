"""Writes all that a stack's services say to the job's own output, each line after its name."""

import asyncio
import os
import time
from pathlib import Path

from ..jobs.log_follower import POLL_SECONDS, Lines, labelled
from ..jobs.spool import Spool
from ..system.debug_log import ignored
from ..system.files import refresh, remove_tree
from ..system.loop import within

_LAST_SECONDS = 120  # for the rest, in case a service could not be stopped
_MUCH = 1 << 16  # bytes, after which it reads on without a pause


class ServiceOutput:
    def __init__(self, directory: Path, labels: list[str]) -> None:
        self._directory = directory
        self._width = max(map(len, labels))
        self._sources = [(it, Spool(directory, rank), Lines()) for rank, it in enumerate(labels)]
        self._is_closing = asyncio.Event()
        self._copying = asyncio.create_task(self._copy())

    async def close(self) -> None:
        self._is_closing.set()
        await self._copying

    async def _copy(self) -> None:
        while not await within(POLL_SECONDS, self._is_closing):
            while (
                await asyncio.to_thread(self._copy_some) > _MUCH and not self._is_closing.is_set()
            ):
                pass
        deadline = time.monotonic() + _LAST_SECONDS
        while await asyncio.to_thread(self._copy_some) and time.monotonic() < deadline:
            pass
        await asyncio.to_thread(self._copy_some, is_last=True)
        await asyncio.to_thread(remove_tree, self._directory)

    def _copy_some(self, is_last: bool = False) -> int:
        """Return how many bytes there were."""
        refresh(self._directory)
        size = 0
        for label, spool, lines in self._sources:
            with ignored(OSError):
                size += len(data := spool.read())
                rows = (labelled(label, self._width, it) + "\n" for it in lines.feed(data, is_last))
                text = memoryview("".join(rows).encode())
                while text:
                    text = text[os.write(1, text) :]
        return size
