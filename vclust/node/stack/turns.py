"""Lets VMs that still boot have a host's CPUs before services that are about to start.

Such a VM has its own service still ahead, so the stack waits longest for it.
"""

import asyncio

from ...system.loop import until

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
        await until(self._has_room, self._changed, _LONGEST_WAIT)
        self._starting += 1
        asyncio.get_running_loop().call_later(_START_SECONDS, self._give_back)

    def _has_room(self) -> bool:
        return not self._booting or len(self._booting) + self._starting < self._cpus

    def _give_back(self) -> None:
        self._starting -= 1
        self._changed.set()
