"""Keeps a VM's own disks as they were at a checkpoint, while the VM runs on.

Its writes go to temporary overlays until the disks have been copied, and are then merged in.
"""

import asyncio
import os
import tempfile

from ....config.settings import Settings
from ....images.filesystem.qcow2 import write_empty
from ....model.errors import Cause, VclustError
from ....system.files import path_for_children
from ....vm.devices import BlankDisk, RootDisk
from ....vm.qemu.options import block_node
from ....vm.qemu.process import NO_SPACE
from ....vm.storage import scratch
from ..guest import Guest
from ..resources import VmResources


def _own_disks(resources: VmResources) -> list[str]:
    """QEMU's names for the disks that the VM writes to, and that end with its job."""
    disks = [it.name for it in resources.spec.all(BlankDisk)]
    return [*disks, resources.top] if resources.storage.overlay.name else disks


async def freeze(guest: Guest, settings: Settings) -> None:
    if not (disks := _own_disks(guest.resources)):
        return
    nodes = await guest.qemu.execute("query-named-block-nodes", flat=True)
    sizes = {node["node-name"]: node["image"]["virtual-size"] for node in nodes}
    caches = {it.name: it.cache for it in guest.spec.all(BlankDisk)}
    for disk in disks:
        name = f"meanwhile-{os.urandom(4).hex()}"
        cache = caches.get(disk) or guest.spec.all(RootDisk)[0].cache
        with tempfile.TemporaryFile(dir=scratch.directory(settings)) as file:  # QEMU keeps it open
            path = path_for_children(file.fileno())
            write_empty(path, sizes[disk])
            await guest.qemu.execute("blockdev-add", **block_node(name, str(path), cache))
            await guest.qemu.execute("blockdev-snapshot", node=disk, overlay=name)
        guest.resources.unmerged[name] = disk


async def merge(guest: Guest) -> None:
    """Undo `freeze`. After a failure, the next save tries again."""
    qemu = guest.qemu
    for name, disk in list(guest.resources.unmerged.items()):
        is_ready = qemu.expect("BLOCK_JOB_READY", device=name)
        ended = qemu.expect("BLOCK_JOB_COMPLETED", device=name)
        try:
            await qemu.execute("block-commit", device=name, **{"job-id": name, "base-node": disk})
            await asyncio.wait([is_ready, ended, qemu.exited], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                await qemu.execute("job-complete", id=name)
                await asyncio.wait([ended, qemu.exited], return_when=asyncio.FIRST_COMPLETED)
            if fault := ended.result().get("error") if ended.done() else "QEMU has exited":
                raise VclustError(
                    f"cannot merge what it wrote during a checkpoint: {fault}.",
                    cause=Cause.NO_SPACE if fault in NO_SPACE else Cause.QEMU,
                )
        finally:
            is_ready.cancel()
            ended.cancel()
        del guest.resources.unmerged[name]
        await qemu.execute("blockdev-del", **{"node-name": name})
