"""Writes a running VM's disk to an image."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from ....model.errors import UsageError, VclustError
from ....protocol.calls import SavedDisk
from ....system.debug_log import ignored
from ....system.loop import in_thread, uninterrupted
from ....vm.boot.container import ContainerBoot
from ....vm.boot.hostfs import HostfsBoot
from ....vm.devices import RootDisk
from ....vm.qemu.options import block_node
from ....vm.spec import LayeredBoot
from . import disks
from .saver import VmSaver


class ImageSaver(VmSaver):
    async def save(self, directory: Path, near: Sequence[Path]) -> SavedDisk:
        """Copy its layers to the directory, while the VM goes on with a new overlay."""
        storage, spec = self._resources.storage, self._guest.spec
        if isinstance(spec.boot, HostfsBoot):
            raise UsageError(
                f"{self._name} runs on its host's own system, which vclust cannot keep.",
                "A VM of a container image can be saved.",
            )
        if not isinstance(boot := spec.boot, LayeredBoot):
            raise UsageError(
                f"{self._name} has no disk to save.", "`vclust ckpt` keeps its memory."
            )
        if self._guest.qemu.is_stopped and self._session:
            raise UsageError(f"{self._name} is paused.", "Let it run on first.")
        with self._vm.reserved():
            await self._check_agent()
            await uninterrupted(disks.merge(self._guest))
            overlay, name = storage.new_overlay(boot), f"overlay-{os.urandom(4).hex()}"
            node = block_node(name, str(overlay), spec.all(RootDisk)[0].cache)
            await self._guest.qemu.execute("blockdev-add", **node)
            async with self._frozen():
                await uninterrupted(self._switch_to(overlay, name))
            self._progress.total = sum(it.size for it in storage.layers)
            keeps = (partial(it.keep, directory, self._progress, near) for it in storage.layers)
            layers = [await in_thread(keep) for keep in keeps]
        config = boot.config if isinstance(boot, ContainerBoot) else None
        return SavedDisk(layers, boot.disk_size, boot.image, bool(self._session), config)

    async def _switch_to(self, overlay: Path, name: str) -> None:
        resources, storage = self._resources, self._resources.storage
        await self._guest.qemu.execute("blockdev-snapshot", node=resources.top, overlay=name)
        storage.layers.append(storage.hold(str(storage.overlay), "qcow2"))
        storage.overlay, resources.top = overlay, name

    @asynccontextmanager
    async def _frozen(self) -> AsyncIterator[None]:
        if not self._session:
            yield
            return
        internal_command = self._session.internal_command("freeze")

        async def thaw() -> None:
            internal_command.end_input()
            await self._see_through(internal_command, "thaw")

        try:
            await self._in_time(internal_command.heard.wait(), "freeze")
            if not internal_command.channel.finished:
                yield
        except BaseException:
            with ignored(VclustError):  # a late thaw would undo the freeze of the next save
                await uninterrupted(thaw())
            raise
        await uninterrupted(thaw())
