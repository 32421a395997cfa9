"""Loads one VM of a checkpoint into a new QEMU."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from ....checkpoints import packing, store
from ....protocol.envelope import Working
from ....protocol.events import Vanished
from ....vm.qemu import cpu_features
from ....vm.spec import SavedVm
from ...rank import Node
from ..guest import Guest
from . import used_files

_NEWS_SECONDS = 1


async def load(
    node: Node, rank: int, saved: SavedVm, start_qemu: Callable[[], Awaitable[Guest]]
) -> Guest:
    """Return its guest, which is still paused."""

    async def keep_telling() -> None:
        while True:
            node.tell(Working("restoring the checkpoint"))
            await asyncio.sleep(_NEWS_SECONDS)

    telling = asyncio.create_task(keep_telling())
    try:
        if not node.plan.is_verified:
            await asyncio.to_thread(store.verify, [*map(Path, saved.files)])
        spec, used = saved.spec.for_rank(rank, str(node.job_dir)), node.plan.work_of(rank).files
        for path in await asyncio.to_thread(used_files.vanished, spec, used):
            node.tell(Vanished(rank, path))
        guest = await start_qemu()
        await cpu_features.check(guest.qemu, saved.cpu_features, saved.spec)
        await guest.qemu.load(partial(packing.send, saved.memory_file))
        return guest
    finally:
        telling.cancel()
