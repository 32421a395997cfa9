"""Gives up on a step of a save when a QEMU no longer answers, as on storage that hangs."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from ....model.errors import VclustError
from ....system.debug_log import ignored
from ....system.loop import in_background, uninterrupted
from ....vm.qemu.process import QemuFailed
from ...rank import Node
from ..rank import VmRank
from .saver import stretched

T = TypeVar("T")

_ANSWER_SECONDS = 300  # pausing a VM flushes its disks
_LOOK_SECONDS = 2


async def watched(
    step: Coroutine[Any, Any, T], node: Node, vms: Sequence[VmRank], is_undoing: bool = False
) -> T:
    """Do the step. One that `is_undoing` a save still finishes, should that QEMU come back."""
    task, seconds = asyncio.create_task(step), stretched(node, _ANSWER_SECONDS)
    try:
        while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
            for vm, qemu in ((it, it.starter.guest.qemu) for it in vms if it.starter.guest):
                qemu.prod()
                if qemu.silent_seconds > seconds:
                    if not is_undoing:
                        task.cancel()
                    in_background(_outlast(task))
                    raise QemuFailed(
                        f"{vm.name}: QEMU has not answered for {seconds} s.",
                        f"The VM goes on if it comes back. `vclust vm kill {vm.name}` ends it.",
                    )
    except asyncio.CancelledError:
        task.cancel()
        await uninterrupted(_outlast(task))
        raise
    return task.result()


async def _outlast(task: "asyncio.Task[Any]") -> None:
    await asyncio.wait([task])
    if not task.cancelled():
        with ignored(VclustError, OSError):
            task.result()
