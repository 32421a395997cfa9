"""Takes one VM through the steps of a checkpoint, which `node/messages.py` describes."""

import asyncio
import io
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ....checkpoints import packing, store
from ....checkpoints.work import KeptService, RankWork
from ....guest.command import GUEST_SCRIPT, Command
from ....images import blobs
from ....model.errors import UsageError, VclustError
from ....model.service import HEALTHCHECK_MARK
from ....model.shell import ANY_SHELL
from ....model.text import quoted
from ....protocol.envelope import Notice
from ....system.debug_log import ignored
from ....system.files import sync
from ....system.loop import in_background, uninterrupted
from ....vm import drives
from ....vm.boot.hostfs import HostfsBoot
from ....vm.boot.initramfs import InitramfsBoot
from ....vm.devices import BlankDisk, Drive, Share
from ....vm.qemu import cpu_features
from ....vm.spec import LayeredBoot, SavedVm, VmSpec
from ....vm.virtiofsd import TO_INSTALL
from ...commands.attempt import Attempt
from ...commands.channel import InternalCommand
from ...commands.session import Session
from ...messages import WrittenVm
from ...rank import Node
from ..rank import VmRank
from . import disks, used_files
from .memory import MemoryCopy, estimate_zeros
from .saver import VmSaver

_STALL_SECONDS = 60


def bytes_to_write(vm: VmRank) -> int:
    """The most that a checkpoint of the VM would take now. Raise if there cannot be a whole one."""
    guest, session = vm.present()
    if session and not session.can_keep_commands:
        raise UsageError(
            f"--ckpt cannot take up the commands of {guest.spec.name}, whose agent is from "
            "release 0.1.0.",
            "Start it from today's image, and not from that release's checkpoint or exported tiny.",
        )
    resources = guest.resources
    files = [Path(held.alias) for held in (*resources.files.values(), *resources.layers)]
    stored = sum(512 * it.stat().st_blocks for it in {*files, *disks.own_disks(resources).values()})
    return (guest.spec.size.memory << 20) + stored


class CheckpointSaver(VmSaver):
    def __init__(
        self,
        node: Node,
        rank: int,
        vm: VmRank,
        progress: blobs.Progress,
        directory: Path,
        goes_on: bool,
    ) -> None:
        super().__init__(node, rank, vm, progress)
        self.rank = rank
        self._directory = directory
        self._goes_on = goes_on
        self._memory: MemoryCopy | None = None
        self._keeping: asyncio.Task[VmSpec] | None = None
        self._is_paused = self._is_held = False
        self._unmounting: InternalCommand | None = None
        self._listing = b""
        self._attempts: Sequence[Attempt] = ()
        self.error_text = ""  # from going on

    async def check(self) -> list[str]:
        """Check that it can be saved, without disturbing it. Return the commands that are lost."""
        spec, session = self._guest.spec, self._session
        if self._vm.trouble:
            raise UsageError(f"{self._name} {self._vm.trouble}.", "Reset it, and try again.")
        is_hostfs = isinstance(spec.boot, HostfsBoot)
        if is_hostfs and not all(share.can_migrate for share in spec.all(Share)):
            raise UsageError(f"{self._name} has its host's system as a mount.", TO_INSTALL)
        if not all(device.can_be_saved for device in spec.devices):
            paths = ", ".join(mount.guest for mount in spec.mounts)
            raise UsageError(
                f"{self._name} has {paths} through virtiofs, and its host cannot save such a VM.",
                TO_INSTALL,
            )
        await self._check_agent()
        if not session:
            return []
        await self._in_time(
            session.has_mounts.wait(), "get its mounts back from the last checkpoint"
        )
        commands = (channel.command for channel in session.commands)
        lost = (it for it in commands if not (it.key and session.can_keep_commands))
        return [f"{self._name}: {title}" for it in lost if (title := _title(it))]

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """The block for all further steps. Afterwards it goes on, unless it is retired."""
        with self._vm.being_saved():
            try:
                yield
            finally:
                await uninterrupted(self._end())

    async def prepare(self) -> None:
        guest, session = self._guest, self._session
        await uninterrupted(disks.merge(guest))
        if session and session.can_keep_commands:
            estimate = partial(estimate_zeros, guest.qemu.pid, guest.spec.size.memory << 20)
            zeros = await self._in_thread(estimate)
            zeroing = session.internal_command("zero-free-memory", str(zeros))
            await self._in_time(zeroing.error_text(), "clear its free memory")  # it may fail
        reasons = (await guest.qemu.execute("query-migrate")).get("blocked-reasons")
        if session and reasons:  # they may be 9p mounts
            self._check_still_up()
            self._is_held = True
            session.hold()
            self._unmounting = session.unmount()
            await self._see_through(self._unmounting, "unmount", UsageError)
            reasons = (await guest.qemu.execute("query-migrate")).get("blocked-reasons")
        if reasons:
            raise UsageError(f"QEMU cannot save {self._name}: {'; '.join(reasons)}.")
        self._memory = self._new_copy()
        self._keeping = asyncio.create_task(self._keep_unchanging())
        if self._goes_on and not self._unmounting:
            self._is_paused = True
            await self._memory.copy_ahead(guest.spec.size.memory)
        if session and session.can_keep_commands and (places := used_files.places(guest.spec)):
            listing = session.internal_command("list-files", *places)
            await self._in_time(listing.error_text(), "list its open files")
            self._listing = listing.output

    async def hold(self) -> None:
        if self._session:
            self._check_still_up()
            self._is_held = True
            await self._in_time(self._session.quieten(), "hold its commands")

    async def pause(self, attempts: Sequence[Attempt]) -> None:
        """Note what its commands are doing, and stop it."""
        assert self._memory
        channels = self._session.kept() if self._session else {}
        self._services = [service.keep() for service in self._vm.services.values()]
        self._work = RankWork(channels, (), tuple(attempt.keep() for attempt in attempts))
        self._attempts, self._is_paused = attempts, True
        self._outputs = [path for attempt in attempts for path in attempt.files.outputs]
        self._memory.expect_pause()
        await self._guest.qemu.execute("stop")

    async def capture(self) -> None:
        assert self._memory
        spec = self._guest.spec
        if self._memory.is_spoilt:
            await self._memory.close()
            self._memory = self._new_copy()
        if self._goes_on:
            await uninterrupted(disks.freeze(self._guest, self._node.settings))
        await self._memory.finish()
        self._used = await self._in_thread(partial(used_files.present, spec, self._listing))
        stamp = partial(drives.stamp, progress=self._progress)
        self._stamps = [await self._in_thread(partial(stamp, it)) for it in spec.all(Drive)]

    async def go_on(self) -> None:
        is_paused, is_held = self._is_paused, self._is_held
        self._is_paused = self._is_held = False
        try:
            if is_paused:
                await self._guest.qemu.unpause()
            if self._session and is_held and self._session.has_greeted:
                await self._resume(self._session)
        except VclustError as error:
            self._fail(error)
        finally:
            if self._session:
                self._session.let_through()

    async def write(self) -> WrittenVm:
        assert self._memory
        assert self._keeping
        resources, qemu = self._resources, self._guest.qemu
        blank = {index: await self._pack(path) for index, path in resources.blank_disks.items()}
        spec = await asyncio.shield(self._keeping)
        spec = spec.with_each(BlankDisk, lambda disk: replace(disk, saved=blank[disk.index]))
        # The next job fills in the variables of its mounts anew.
        spec = spec.with_each(Share, lambda share: self._vm.spec.all(Share)[share.index])
        choices = replace(spec.qemu, machine=await self._versioned_machine())
        saved = SavedVm(
            spec=replace(spec, boot=spec.boot.for_checkpoint(), qemu=choices),
            accelerator=self._vm.qemu.accelerator,
            machine_id=self._guest.machine_id,
            has_agent=bool(self._session),
            drive_stamps=tuple(self._stamps),
            cpu_features=tuple(await cpu_features.present(qemu, self._vm.spec)),
            overlay=await self._pack(resources.overlay) if resources.overlay.name else "",
            memory_file=await self._in_thread(self._memory.seal),
        )
        return WrittenVm(saved, await self._in_thread(self._write_work))

    def retire(self) -> None:
        self._is_paused, self._session = False, None
        for attempt in self._attempts:
            attempt.files.retire()
        self._vm.retire()

    def _check_still_up(self) -> None:
        if self._vm.present()[1] is not self._session:
            raise VclustError(f"{self._name} went down while it was being saved.")

    def _new_copy(self) -> MemoryCopy:
        seconds = self._stretched(_STALL_SECONDS)
        return MemoryCopy(self._guest.qemu, self._directory, self._progress, seconds)

    async def _keep_unchanging(self) -> VmSpec:
        """Write the files that it only reads, and return its spec with their names."""
        resources, spec, boot, names = self._resources, self._guest.spec, self._guest.spec.boot, {}
        near = await self._in_thread(partial(store.others, self._directory))  # to link from
        # QEMU reads the layers of a disk where they are, so those stay as they are.
        to_pack = boot.plain().files if isinstance(boot, InitramfsBoot) else []
        for path, held in resources.files.items():
            if path in to_pack:
                keep, is_cached = self._node.boot_files.keep, path in boot.cached_files
                names[path] = await keep(path, held, is_cached, self._directory, self._progress)
            else:
                names[path] = await self._keep(held, self._directory, near)
        spec = replace(spec, boot=boot.with_files(names.__getitem__))
        if isinstance(boot, LayeredBoot):
            layers = [await self._keep(it, self._directory, near) for it in resources.layers]
            spec = spec.with_boot(layers=tuple(layers))
        return spec

    async def _pack(self, disk: Path) -> str:
        return await self._in_thread(
            partial(packing.pack_file, disk, self._directory, self._progress)
        )

    def _write_work(self) -> RankWork:
        for path in filter(Path.is_file, map(Path, self._outputs)):
            with ignored(OSError):  # a restore then finds it short, and runs its task again
                sync(path)
        services = tuple(self._write_service(*pair) for pair in self._services)
        files = used_files.described(self._guest.spec, self._used, self._progress)
        return replace(self._work, services=services, files=files)

    def _write_service(self, service: KeptService, log: bytes) -> KeptService:
        request = service.request
        if not isinstance(self._guest.spec.boot, HostfsBoot):  # the guest has never seen them
            request = replace(request, command=request.command._replace(caller_env=None))
        name = packing.pack(io.BytesIO(log).read, self._directory, self._progress)
        return replace(service, request=request, log=name)

    async def _versioned_machine(self) -> str:
        """Its machine type with a version, which later QEMUs keep as it is."""
        machine = self._guest.spec.qemu.machine or self._vm.qemu.machine
        kind, comma, properties = machine.partition(",")
        known = await self._guest.qemu.execute("query-machines")
        kind = next((it["name"] for it in known if it.get("alias") == kind), kind)
        return kind + comma + properties

    async def _end(self) -> None:
        if self._memory:
            await self._memory.close()
        await self.go_on()
        if self._keeping:
            self._progress.abandoned.set()
            await asyncio.gather(self._keeping, return_exceptions=True)
        try:
            await disks.merge(self._guest)
        except VclustError as error:
            self._fail(VclustError(f"{self._name}: {error}"))

    def _fail(self, error: VclustError) -> None:
        self.error_text = f"after the checkpoint, {error}"
        if self._session and not self._session.has_mounts.is_set():
            self.error_text += " Commands wait for its mounts, which `vclust reset` brings back."
        self._node.tell(Notice(self.error_text))

    async def _resume(self, session: Session) -> None:
        """Set its clock, and mount its shares again. An unmounting is not awaited twice."""
        session.let_guest_speak()
        if self._unmounting and not self._unmounting.channel.finished:
            in_background(self._resume_after(self._unmounting, session))
        else:
            await self._see_through(session.resume(), "remount")

    async def _resume_after(self, unmounting: InternalCommand, session: Session) -> None:
        try:
            await self._in_time(unmounting.error_text(), "finish unmounting")
        except VclustError as error:
            self._fail(error)
            await unmounting.error_text()
        try:
            if session.has_greeted:  # else it has gone down meanwhile
                await self._see_through(session.resume(), "remount")
        except VclustError as error:
            self._fail(error)


def _title(command: Command) -> str:
    """How to name a command to the user, or nothing if it has no result to lose."""
    if command.argv[0].startswith("vclust:") or HEALTHCHECK_MARK in command.env:
        return ""
    if "VCLUST_SERVICE" in command.env:
        return f"service {command.env['VCLUST_SERVICE']}"
    if "VCLUST_TASK_ID" in command.env:
        return f"task {command.env['VCLUST_TASK_ID']}"
    if GUEST_SCRIPT in " ".join(command.argv):
        return "the -b script"
    return quoted(command.argv[-1] if command.argv[:-1] == ANY_SHELL else " ".join(command.argv))
