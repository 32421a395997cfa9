"""Brings one VM of a checkpoint back."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ....checkpoints import packing, store
from ....model.errors import UsageError
from ....protocol.envelope import Working
from ....protocol.events import Loaded, Vanished
from ....vm.qemu import cpu_features
from ....vm.spec import SavedVm
from ...commands import restored
from ...rank import Node
from ..guest import Guest
from ..rank import VmRank
from ..starter import Starter
from . import used_files

_NEWS_SECONDS = 1


async def restore(node: Node, rank: int, vm: VmRank) -> None:
    """The VM's first life in this job."""
    saved, starter = node.plan.saved[rank], vm.starter
    if not saved.state.is_off and saved.accelerator != (accelerator := starter.qemu.accelerator):
        raise UsageError(
            f"it was saved under {saved.accelerator}, and this host has {accelerator}."
        )
    async with node.starting:
        with _telling(node):
            guest = await _load(node, rank, saved, starter)
    if not guest:
        if vm.own_service:
            vm.own_service.forget()
        restored.take_up(node, rank, vm)
        await vm.leave_off(
            saved.state, f"{saved.state.description} before its cluster was saved", is_earlier=True
        )
        return
    # None runs before all can: it would wait in vain for a peer, or work for a failed restore.
    node.tell(Loaded(rank))
    await guest.watch(node.all_loaded.wait())
    restored.take_up(node, rank, vm)
    async with node.starting:
        await guest.qemu.execute("cont")
        async with guest.booting(starter.deadline(), guest.spec.boot_timeout):
            if saved.has_agent:
                guest.session.expect(node.plan.work_of(rank).channels)
                await guest.watch(guest.greet())
                await guest.configure(is_restored=True, ends_commands=node.plan.ends_commands)
    await vm.go_on(guest, saved.has_agent, saved.state)


async def _load(node: Node, rank: int, saved: SavedVm, starter: Starter) -> Guest | None:
    """Return its guest, which is still paused. One that was off gets only its disks."""
    if not node.plan.is_verified:
        await asyncio.to_thread(store.verify, [*map(Path, saved.files)])
    spec, used = saved.spec.for_rank(rank, str(node.job_dir)), node.plan.work_of(rank).files
    for path in await asyncio.to_thread(used_files.vanished, spec, used):
        node.tell(Vanished(rank, path))
    await starter.open_saved(saved)
    if saved.state.is_off:
        await starter.storage.fill()
        return None
    guest = await starter.new_guest(is_incoming=True)
    await cpu_features.check(guest.qemu, saved.cpu_features, saved.spec)
    await guest.qemu.load(partial(packing.send, saved.memory_file))
    return guest


@contextmanager
def _telling(node: Node) -> Iterator[None]:
    async def keep_telling() -> None:
        while True:
            node.tell(Working("restoring the checkpoint"))
            await asyncio.sleep(_NEWS_SECONDS)

    telling = asyncio.create_task(keep_telling())
    try:
        yield
    finally:
        telling.cancel()
