"""Writes a running VM's disk to an image, or all of it to a checkpoint."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ...guest import faults
from ...guest.command import GUEST_SCRIPT, Command
from ...images import blobs
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.shell import ANY_SHELL
from ...model.text import quoted
from ...protocol.calls import SavedDisk
from ...protocol.envelope import Notice
from ...system.loop import uninterrupted, within
from ...vm import drives
from ...vm.boot.container import ContainerBoot
from ...vm.boot.hostfs import HostfsBoot
from ...vm.devices import BlankDisk, Drive, RootDisk, Share
from ...vm.qemu import cpu_features
from ...vm.qemu.options import block_node
from ...vm.spec import LayeredBoot, SavedVm
from ..commands.channel import InternalCommand
from ..commands.session import Session
from ..rank import Node
from .rank import VmRank

T = TypeVar("T")
# With the default boot timeout. A longer one, for a slow host, stretches them as much.
_DEFAULT_BOOT_SECONDS = 60
_GUEST_SECONDS = 90
_ANSWER_SECONDS = 15
_STALL_SECONDS = 60


class VmSaver:
    """One save of one VM."""

    def __init__(self, node: Node, rank: int, vm: VmRank, progress: blobs.Progress) -> None:
        self._node = node
        self._name = vm_name(rank)
        self._progress = progress
        self._vm = vm
        self._guest, self._session = vm.running()
        self._resources = self._guest.resources
        self._is_paused = False
        self._unmounting: InternalCommand | None = None
        self.error_text = ""  # from going on

    async def save_disk(self, directory: Path, near: Sequence[Path]) -> SavedDisk:
        """Copy its layers to the directory, while the VM goes on with a new overlay."""
        resources, spec = self._resources, self._guest.spec
        self._refuse_hostfs()
        if not isinstance(boot := spec.boot, LayeredBoot):
            raise UsageError(
                f"{self._name} has no disk to save.", "`vclust ckpt` keeps its memory."
            )
        with self._vm.being_saved():
            await self._check_agent()
            overlay, name = resources.new_overlay(boot), f"overlay-{os.urandom(4).hex()}"
            node = block_node(name, str(overlay), spec.all(RootDisk)[0].cache)
            await self._guest.qemu.execute("blockdev-add", **node)
            async with self._frozen():
                await uninterrupted(self._switch_to(overlay, name))
            layers = [await self._keep(layer, directory, near) for layer in resources.layers]
        config = boot.config if isinstance(boot, ContainerBoot) else None
        return SavedDisk(layers, boot.disk_size, boot.image, bool(self._session), config)

    async def check(self) -> list[str]:
        """Check that it can be saved, without disturbing it. Return the commands that run in it."""
        if self._vm.trouble:
            raise UsageError(f"{self._name} {self._vm.trouble}.", "Reset it, and try again.")
        self._refuse_hostfs()
        if not all(device.can_be_saved for device in self._guest.spec.devices):
            paths = ", ".join(mount.guest for mount in self._guest.spec.mounts)
            raise UsageError(
                f"{self._name} has {paths} through virtiofs, and its host cannot save such a VM.",
                "That takes QEMU 8.2 and virtiofsd 1.11.",
            )
        await self._check_agent()
        commands = self._session.commands if self._session else []
        return [f"{self._name}: {title}" for it in commands if (title := _title(it.command))]

    @asynccontextmanager
    async def prepared(self) -> AsyncIterator[None]:
        """Unmount its 9p shares for a checkpoint. Afterwards it goes on, unless it is retired."""
        with self._vm.being_saved():
            try:
                await self._prepare()
                yield
            finally:
                await uninterrupted(self._go_on())

    async def pause(self) -> None:
        self._is_paused = True
        await self._guest.qemu.execute("stop")

    async def write(self, directory: Path) -> SavedVm:
        resources, qemu, spec = self._resources, self._guest.qemu, self._guest.spec
        async with qemu.migrating(without_memory=False) as stream:
            stream.settimeout(self._stretched(_STALL_SECONDS))
            receive = partial(blobs.receive, stream.recv, directory, "memory", self._progress)
            memory = await self._in_thread(receive)
        names = {path: await self._keep(held, directory) for path, held in resources.files.items()}
        spec = replace(spec, boot=spec.boot.with_files(names.__getitem__))
        disks = {n: await self._copy(path, directory) for n, path in resources.blank_disks.items()}
        spec = spec.with_each(BlankDisk, lambda disk: replace(disk, saved=disks[disk.index]))
        if isinstance(spec.boot, LayeredBoot):
            layers = [await self._keep(layer, directory) for layer in resources.layers]
            spec = spec.with_boot(layers=(*layers, await self._copy(resources.overlay, directory)))
        # The next job fills in the variables of its mounts anew.
        spec = spec.with_each(Share, lambda share: self._vm.spec.all(Share)[share.index])
        choices = replace(spec.qemu, machine=await self._versioned_machine())
        stamps = [
            await self._in_thread(partial(drives.stamp, drive, self._progress))
            for drive in spec.all(Drive)
        ]
        return SavedVm(
            spec=replace(spec, boot=spec.boot.for_checkpoint(), qemu=choices),
            memory_file=memory,
            accelerator=self._vm.qemu.accelerator,
            machine_id=self._guest.machine_id,
            has_agent=bool(self._session),
            drive_stamps=tuple(stamps),
            cpu_features=tuple(await cpu_features.present(qemu, self._vm.spec)),
        )

    def retire(self) -> None:
        self._is_paused, self._session = False, None
        self._vm.retire()

    async def _versioned_machine(self) -> str:
        """Its machine type with a version, which later QEMUs keep as it is."""
        machine = self._guest.spec.qemu.machine or self._vm.qemu.machine
        kind, comma, properties = machine.partition(",")
        known = await self._guest.qemu.execute("query-machines")
        kind = next((it["name"] for it in known if it.get("alias") == kind), kind)
        return kind + comma + properties

    async def _check_agent(self) -> None:
        seconds = self._stretched(_ANSWER_SECONDS)
        if self._session and not await self._session.answers(seconds):
            raise VclustError(f"{self._name} gave no answer for {seconds} s.")

    def _stretched(self, seconds: int) -> int:
        chosen = self._node.plan.request.boot_timeout or self._node.settings.boot_timeout
        return round(seconds * max(1, chosen / _DEFAULT_BOOT_SECONDS))

    async def _prepare(self) -> None:
        if self._session:
            self._session.hold()
            self._unmounting = self._session.internal_command("unmount")
            await self._see_through(self._unmounting, "unmount", UsageError)
        if reasons := (await self._guest.qemu.execute("query-migrate")).get("blocked-reasons"):
            raise UsageError(f"QEMU cannot save {self._name}: {'; '.join(reasons)}.")

    async def _go_on(self) -> None:
        try:
            if self._is_paused:
                await self._guest.qemu.execute("cont")
            if self._session and not self._vm.trouble:
                await self._resume(self._session)
        except VclustError as error:
            self.error_text = f"after the checkpoint, {error}"
            self._node.tell(Notice(self.error_text))
        finally:
            if self._session:
                self._session.let_through()

    async def _resume(self, session: Session) -> None:
        """Mount its shares again. A guest that is still unmounting is not waited for twice."""

        def start() -> InternalCommand:
            return session.internal_command("resume", str(time.time()))

        if self._unmounting and not self._unmounting.channel.finished:
            self._unmounting.on_end = start
        else:
            await self._see_through(start(), "remount")

    async def _switch_to(self, overlay: Path, name: str) -> None:
        resources = self._resources
        await self._guest.qemu.execute("blockdev-snapshot", node=resources.top, overlay=name)
        resources.layers.append(resources.hold(str(resources.overlay), "qcow2"))
        resources.overlay, resources.top = overlay, name

    @asynccontextmanager
    async def _frozen(self) -> AsyncIterator[None]:
        if not self._session:
            yield
            return
        internal_command = self._session.internal_command("freeze")
        seconds = self._stretched(_GUEST_SECONDS)
        try:
            if not await within(seconds, internal_command.heard):
                raise VclustError(f"{self._name} did not freeze within {seconds} s.")
            if not internal_command.channel.finished:
                yield
        finally:
            internal_command.end_input()
        await self._see_through(internal_command, "thaw")

    async def _see_through(
        self, internal_command: InternalCommand, verb: str, refusal: type[VclustError] = VclustError
    ) -> None:
        seconds = self._stretched(_GUEST_SECONDS)
        try:
            error_text = await asyncio.wait_for(internal_command.error_text(), seconds)
        except TimeoutError:
            raise VclustError(f"{self._name} did not {verb} within {seconds} s.") from None
        if error_text:
            status = internal_command.result and internal_command.result.status
            # Agents in older checkpoints and images have no such status, only the text.
            is_busy = status == faults.BUSY or error_text.endswith("is busy")
            hint = "End what uses it, and try again." if is_busy else ""
            raise refusal(f"{self._name}: {error_text}.", hint)

    def _refuse_hostfs(self) -> None:
        if isinstance(self._guest.spec.boot, HostfsBoot):
            raise UsageError(
                f"{self._name} runs on its host's own system, which vclust cannot keep.",
                "A VM of a container image can be saved.",
            )

    async def _copy(self, disk: Path, directory: Path) -> str:
        with disk.open("rb") as file:
            receive = partial(blobs.receive, file.read, directory, "qcow2", self._progress)
            return await self._in_thread(receive)

    async def _keep(self, held: blobs.Held, directory: Path, near: Sequence[Path] = ()) -> str:
        return await self._in_thread(partial(held.keep, directory, self._progress, near))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Do the work in a thread, which stops soon after the client has gone."""
        return await uninterrupted(asyncio.to_thread(work))


def _title(command: Command) -> str:
    """How to name a command to the user, or nothing if it has no result to lose."""
    if command.argv[0].startswith("vclust:"):
        return ""
    if "VCLUST_SERVICE" in command.env:
        return f"service {command.env['VCLUST_SERVICE']}"
    if "VCLUST_TASK_ID" in command.env:
        return f"task {command.env['VCLUST_TASK_ID']}"
    if GUEST_SCRIPT in " ".join(command.argv):
        return "the -b script"
    return quoted(command.argv[-1] if command.argv[:-1] == ANY_SHELL else " ".join(command.argv))
