"""Finds or builds the warm image for each kind of VM on this host, once."""

import asyncio
import os
from functools import cached_property
from pathlib import Path

from ...guest.kernel import kernel_version
from ...guest.setup.network import BLANK
from ...model.errors import VclustError
from ...model.hosts.placement import Slot
from ...model.text import printable
from ...protocol.envelope import Notice, Working
from ...system.debug_log import debug
from ...system.files import acquire, disk_usage, is_in_memory, path_for_children
from ...system.machine.resources import available_memory
from ...vm import warm
from ...vm.console import Console
from ...vm.huge_pages import prefers_quick_start
from ...vm.qemu.binary import Qemu
from ...vm.qemu.process import QemuFailed
from ...vm.spec import VmSpec
from ...vm.storage import scratch
from ..rank import Node
from .guest import Guest, Identity
from .resources import VmResources
from .storage import VmStorage

_RESEEDS = (5, 12)  # before it, RNDRESEEDCRNG is missing, or leaves most of the state as it was


class _OldKernel(Exception):
    pass


class WarmImages:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._limit = node.settings.warm_cache_size << 20
        self._entries: dict[VmSpec, warm.Entry] = {}
        self._tasks: dict[VmSpec, asyncio.Task[warm.WarmImage | None]] = {}
        self._rejected: set[VmSpec] = set()
        self.proven: set[VmSpec] = set()  # a clone has answered

    async def get(
        self, qemu: Qemu, spec: VmSpec, console: Console, slot: Slot
    ) -> warm.WarmImage | None:
        """The spec's warm image, or None to boot cold. Raise if the guest itself does not boot."""
        is_wanted = self._limit and spec.warm and spec.can_be_cloned and prefers_quick_start(spec)
        if not is_wanted or spec in self._rejected:
            return None
        if spec not in self._tasks:
            self._tasks[spec] = asyncio.create_task(self._obtain(qemu, spec, console, slot))
        return await asyncio.shield(self._tasks[spec])

    def explain_cold_boot(self, spec: VmSpec) -> None:
        """Say, once, why a spec that is laid out cannot be cloned."""
        if spec not in self._rejected:
            self._rejected.add(spec)
            why = (
                "with its `custom-args`, machine or image, a clone cannot get virtiofs or a --disk"
            )
            if not all(device.can_be_saved for device in spec.devices):
                why = "its mounts need virtiofs, which starts warm from QEMU 8.2 and virtiofsd 1.11"
            self._node.tell(Notice(f"{spec.name} boots cold: {why}"))

    def reject(self, spec: VmSpec, error: Exception) -> None:
        """Note that a clone failed. Unless another worked, the next cluster builds anew."""
        if spec not in self._rejected:
            self._rejected.add(spec)
            if spec not in self.proven:
                self._entries[spec].invalidate()
            self._give_up(error)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for entry in self._entries.values():
            entry.close()
        self._trim()

    def _give_up(self, error: Exception) -> None:
        self._node.tell(Notice(f"booting cold, as warm start failed: {error}"))

    def _trim(self) -> None:
        if self._entries:
            warm.trim(self._root, self._limit)

    @cached_property
    def _root(self) -> Path:
        return scratch.directory(self._node.settings, self._node.job) / "warm"

    def _reason_to_boot_cold(self, key: str, slot: Slot) -> str:
        """Why no warm image should be built for that slot's VM, if there is a reason."""
        node = self._node
        here = [it for it in node.placement.slots if it.host == slot.host]
        if is_in_memory(self._root):
            # A scheduler has not granted that memory, and would give it to the next job too.
            if node.job.is_scheduled:
                return f"{self._root} is in memory"
            if available_memory(0) < sum(it.memory for it in here) + 2 * slot.memory:
                return f"{self._root} is in memory, which is short"
        is_alone = sum(it.template == slot.template for it in here) == 1
        wanted = self._root.with_name(f"wanted-{key}")  # by an earlier cluster of this job
        if is_alone and scratch.ends_with(node.job, self._root) and not wanted.exists():
            wanted.touch()
            return f"{self._root} ends with this job, and no other VM would use it"
        return ""

    async def _obtain(
        self, qemu: Qemu, spec: VmSpec, console: Console, slot: Slot
    ) -> warm.WarmImage | None:
        seconds, root = spec.boot_timeout, self._root
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            key = warm.warm_key(qemu, spec)
            unfit = self._node.settings.local("probes") / f"old-kernel-{key}"
            if unfit.exists():
                return None
            if spec.size.memory << 20 > self._limit and is_in_memory(root):
                raise OSError(f"{root} is in memory, and the VM is larger than warm-cache-size.")
            entry = self._entries[spec] = warm.Entry(root / key)
            if image := entry.open():
                return image
            if reason := self._reason_to_boot_cold(key, slot):
                debug("%s boots cold: %s", spec.name, reason)
                return None
            text = f"booting {spec.name} once, to clone it from now on"
            self._node.tell(Working(text))
            lock = os.open(entry.build_lock, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                if not acquire(lock) and not await _acquire_later(lock, seconds / 2):
                    raise OSError("another cluster has been building its warm image for too long.")
                if image := entry.open():
                    return image
                await self._build(entry, qemu, spec, console, deadline)
                return entry.open()
            finally:
                os.close(lock)
        except _OldKernel as error:
            self._node.tell(Notice(str(error)))
            unfit.touch()
            return None
        except (QemuFailed, OSError) as error:  # such as a full disk
            self._give_up(error)
            return None

    async def _build(
        self, entry: warm.Entry, qemu: Qemu, spec: VmSpec, console: Console, deadline: float
    ) -> None:
        spec = spec.blank()
        storage = VmStorage(self._node, spec, BLANK)
        memory = entry.begin(spec.size.memory << 20 if spec.has_one_memory else 0)
        try:
            await storage.open(overlay=entry.disk)
            resources = VmResources(self._node, storage, None)
            with resources.closed_on_failure():
                if spec.has_one_memory:
                    resources.map_memory(memory, is_written=True)
                await resources.attach()
                guest = Guest(self._node, qemu, resources, "warm", Identity(), console)
            try:
                async with guest.booting(deadline, spec.boot_timeout):
                    await guest.qemu.boot()
                    if not await spec.boot.first_answer(guest, deadline):
                        raise OSError(f"{spec.name} has no cloud-init.")
                    await _check_kernel(guest)
                    if spec.boot.has_init:  # else each clone is the first to be configured
                        await spec.boot.finish(guest, deadline)
                    state = await _save(guest, qemu, memory)
            finally:
                await guest.close()
            try:
                entry.publish(state)
            except VclustError as error:
                raise OSError(error) from None
        except BaseException:
            entry.discard()
            raise
        finally:
            storage.close()
            os.close(memory)
        if (size := disk_usage(entry.disk.parent)) > self._limit:
            text = f"a warm image of {size >> 20} MiB will not be kept; raise warm-cache-size"
            self._node.tell(Notice(text))
        self._trim()


async def _save(guest: Guest, qemu: Qemu, memory: int) -> bytes:
    """Return the state that the `memory` file lacks. With several nodes, that gets all of it."""
    if guest.spec.has_one_memory:
        return await guest.qemu.save()
    await guest.qemu.execute("stop")
    await guest.qemu.save_to(path_for_children(memory), qemu.has_file_uri, guest.spec.boot_timeout)
    return b""


async def _check_kernel(guest: Guest) -> None:
    internal_command = guest.session.run(["uname", "-r"])
    await guest.watch(internal_command.error_text())
    release = printable(internal_command.output[:64].decode(errors="replace").strip())
    if kernel_version(release) < _RESEEDS:
        raise _OldKernel(
            f"{guest.spec.name} boots cold: clones of its kernel ({release}), which is older "
            "than 5.12, could share their random numbers"
        )


async def _acquire_later(lock: int, seconds: float) -> bool:
    """`acquire` in a thread. That has its own descriptor, as a cancelled caller closes `lock`."""

    def wait(copy: int) -> bool:
        with open(copy, "rb"):
            return acquire(copy, seconds)

    return await asyncio.to_thread(wait, os.dup(lock))
