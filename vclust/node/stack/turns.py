"""Lets VMs that still boot have a host's CPUs before services that are about to start.

Such a VM has its own service still ahead, so the stack waits longest for it.
"""

import asyncio
from contextlib import suppress

_LONGEST_WAIT = 1  # second; a full VM may boot for minutes
_START_SECONDS = 0.2  # for which a service counts as starting


class Turns:
    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._booting: set[int] = set()
        self._starting = 0
        self._changed = asyncio.Event()

    def note(self, rank: int, is_booting: bool) -> None:
        (self._booting.add if is_booting else self._booting.discard)(rank)
        self._changed.set()

    async def take(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while self._booting and len(self._booting) + self._starting >= self._cpus:
                    self._changed.clear()
                    await self._changed.wait()
        self._starting += 1
        asyncio.get_running_loop().call_later(_START_SECONDS, self._give_back)

    def _give_back(self) -> None:
        self._starting -= 1
        self._changed.set()
