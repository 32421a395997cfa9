"""Puts a VM's disks, the files that it boots from, and its services' logs in a checkpoint."""

import asyncio
import io
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ....checkpoints import packing, store
from ....checkpoints.work import KeptService
from ....images import blobs
from ....system.loop import in_thread
from ....vm.boot.disk import DiskBoot
from ....vm.boot.hostfs import HostfsBoot
from ....vm.boot.initramfs import InitramfsBoot
from ....vm.devices import BlankDisk, Share
from ....vm.spec import LayeredBoot, SavedVm, VmSpec
from ...rank import Node
from ..starter import Starter


class FileSaver:
    def __init__(
        self, node: Node, starter: Starter, directory: Path, progress: blobs.Progress
    ) -> None:
        self._node, self._starter, self._storage = node, starter, starter.storage
        self._directory, self._progress = directory, progress

    async def keep_unchanging(self, is_off: bool = False) -> VmSpec:
        """Write the files that it only reads, and return its spec with their names."""
        storage, directory, progress = self._storage, self._directory, self._progress
        spec, boot, names, files = storage.spec, storage.spec.boot, {}, dict(storage.files)
        near = await asyncio.to_thread(store.others, directory)  # to link from
        if is_off and isinstance(boot, DiskBoot) and boot.firmware:  # else its state has them
            files[boot.firmware_variables] = storage.hold(str(storage.firmware_variables))
        # QEMU reads the layers of a disk where they are, so those stay as they are.
        to_pack = boot.plain().files if isinstance(boot, InitramfsBoot) else []
        for path, held in files.items():
            if path in to_pack:
                keep, is_cached = self._node.boot_files.keep, path in boot.cached_files
                names[path] = await keep(path, held, is_cached, directory, progress)
            else:
                names[path] = await in_thread(partial(held.keep, directory, progress, near))
        spec = replace(spec, boot=boot.with_files(names.__getitem__))
        if isinstance(boot, LayeredBoot):
            keeps = (partial(it.keep, directory, progress, near) for it in storage.layers)
            spec = spec.with_boot(layers=tuple([await in_thread(keep) for keep in keeps]))
        return spec

    async def keep_disks(self, spec: VmSpec) -> SavedVm:
        """Write the disks that it writes to. `spec` is from `keep_unchanging`."""
        storage, starter = self._storage, self._starter
        blank = {index: await self._pack(path) for index, path in storage.blank_disks.items()}
        spec = spec.with_each(BlankDisk, lambda disk: replace(disk, saved=blank[disk.index]))
        # The next job fills in the variables of its mounts anew.
        spec = spec.with_each(Share, lambda share: starter.spec.all(Share)[share.index])
        return SavedVm(
            spec=replace(spec, boot=spec.boot.for_checkpoint()),
            memory_file="",
            accelerator=starter.qemu.accelerator,
            machine_id=starter.identity.machine_id,
            has_agent=False,
            overlay=await self._pack(storage.overlay) if storage.overlay.name else "",
            clock_offset=starter.identity.clock_offset,
        )

    def keep_service(self, service: KeptService, log: bytes) -> KeptService:
        """Write a service's log. This blocks."""
        request = service.request
        if not isinstance(self._storage.spec.boot, HostfsBoot):  # the guest has never seen them
            request = replace(request, command=request.command._replace(caller_env=None))
        name = packing.pack(io.BytesIO(log).read, self._directory, self._progress)
        return replace(service, request=request, log=name)

    async def _pack(self, disk: Path) -> str:
        return await in_thread(partial(packing.pack_file, disk, self._directory, self._progress))
