"""Takes one VM through the steps of a checkpoint, which `node/messages.py` describes."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ....checkpoints.work import RankWork
from ....images import blobs
from ....model.errors import UsageError, VclustError
from ....model.states import VmState
from ....system.debug_log import ignored
from ....system.files import sync
from ....system.loop import in_thread
from ....vm.devices import Drive
from ....vm.qemu import cpu_features
from ....vm.spec import VmSpec
from ....vm.storage import drives
from ...commands.attempt import Attempt
from ...messages import WrittenVm
from ...rank import Node
from ..rank import VmRank
from . import disks, used_files
from .files import FileSaver
from .memory import MemoryCopy, estimate_zeros
from .whole import OffVmSaver, WholeVmSaver


def bytes_to_write(vm: VmRank) -> int:
    """The most that a checkpoint of the VM would take now. Raise if there cannot be a whole one."""
    storage, session = vm.starter.storage, None if vm.state.is_off else vm.present()[1]
    if session and not session.can_keep_commands:
        raise UsageError(
            f"--ckpt cannot take up the commands of {storage.spec.name}, whose agent is from "
            "release 0.1.0.",
            "Start it from today's image, and not from that release's checkpoint or exported tiny.",
        )
    files = [Path(held.alias) for held in (*storage.files.values(), *storage.layers)]
    stored = sum(512 * it.stat().st_blocks for it in {*files, *storage.own_files})
    return (storage.spec.size.memory << 20) + stored


def saver_for(
    node: Node, rank: int, vm: VmRank, progress: blobs.Progress, directory: Path, goes_on: bool
) -> "AnySaver":
    if vm.state.is_off:
        return OffCheckpointSaver(rank, vm, FileSaver(node, vm.starter, directory, progress))
    return CheckpointSaver(node, rank, vm, progress, directory, goes_on)


class OffCheckpointSaver(OffVmSaver):
    def __init__(self, rank: int, vm: VmRank, files: FileSaver) -> None:
        super().__init__(rank, vm)
        self._files = files

    async def pause(self, attempts: Sequence[Attempt]) -> None:
        pass

    async def capture(self) -> None:
        pass

    async def write(self) -> WrittenVm:
        saved = await self._files.keep_disks(await self._files.keep_unchanging(is_off=True))
        kept = [(it.keep(), it.read_log()) for it in self._vm.services.values()]
        services = [await asyncio.to_thread(self._files.keep_service, *pair) for pair in kept]
        return WrittenVm(replace(saved, state=self._state), RankWork(services=(*services,)))

    def retire(self) -> None:
        self._vm.retire()


class CheckpointSaver(WholeVmSaver):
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
        self._directory = directory
        self._files = FileSaver(node, vm.starter, directory, progress)
        self._goes_on = goes_on
        self._memory: MemoryCopy | None = None
        self._keeping: asyncio.Task[VmSpec] | None = None
        self._listing = b""
        self._attempts: Sequence[Attempt] = ()

    async def prepare(self) -> None:
        guest, session = self._guest, self._session
        await super().prepare()
        may_run = self._state is not VmState.PAUSED  # for longer than it must
        if session and session.can_keep_commands and may_run:
            sizes = [size << 20 for size in guest.spec.memory_blocks]
            zeros = await in_thread(partial(estimate_zeros, guest.qemu.pid, sizes))
            zeroing = session.internal_command("zero-free-memory", str(zeros))
            await self._in_time(zeroing.error_text(), "clear its free memory")  # it may fail
        await self._make_savable()
        self._memory = self._new_copy()
        self._keeping = asyncio.create_task(self._files.keep_unchanging())
        if self._goes_on and may_run and not self._unmounting:
            self._is_paused = True
            await self._memory.copy_ahead(guest.spec.size.memory)
        if session and session.can_keep_commands and (places := used_files.places(guest.spec)):
            listing = session.internal_command("list-files", *places)
            await self._in_time(listing.error_text(), "list its open files")
            self._listing = listing.output

    async def pause(self, attempts: Sequence[Attempt]) -> None:
        """Note what its commands are doing, and stop it."""
        assert self._memory
        channels = self._session.kept() if self._session else {}
        self._services = [(it.keep(), it.read_log()) for it in self._vm.services.values()]
        self._work = RankWork(channels, (), tuple(attempt.keep() for attempt in attempts))
        self._attempts, self._is_paused = attempts, True
        self._outputs = [path for attempt in attempts for path in attempt.files.outputs]
        self._memory.expect_pause()
        await self._guest.qemu.execute("stop")

    async def capture(self) -> None:
        assert self._memory
        spec = self._guest.spec
        if self._memory.is_outdated:
            await self._memory.close()
            self._memory = self._new_copy()
        if self._goes_on:
            await self._without_break(disks.freeze(self._guest, self._node.settings))
        await self._memory.finish()
        self._used = await in_thread(partial(used_files.present, spec, self._listing))
        stamp = partial(drives.stamp, progress=self._progress)
        self._stamps = [await in_thread(partial(stamp, it)) for it in spec.all(Drive)]

    async def write(self) -> WrittenVm:
        assert self._memory
        assert self._keeping
        saved = await self._files.keep_disks(await asyncio.shield(self._keeping))
        choices = replace(saved.spec.qemu, machine=await self._versioned_machine())
        saved = replace(
            saved,
            spec=replace(saved.spec, qemu=choices),
            has_agent=bool(self._session),
            drive_stamps=tuple(self._stamps),
            cpu_features=tuple(await cpu_features.present(self._guest.qemu, self._vm.starter.spec)),
            memory_file=await in_thread(self._memory.seal),
            state=self._state,
        )
        return WrittenVm(saved, await in_thread(self._write_work))

    def retire(self) -> None:
        self._is_paused, self._is_woken, self._session = False, False, None
        for attempt in self._attempts:
            attempt.files.retire()
        self._vm.retire()

    def _new_copy(self) -> MemoryCopy:
        return MemoryCopy(self._guest.qemu, self._directory, self._progress, self._stall_seconds)

    def _write_work(self) -> RankWork:
        for path in filter(Path.is_file, map(Path, self._outputs)):
            with ignored(OSError):  # a restore then finds it short, and runs its task again
                sync(path)
        services = tuple(self._files.keep_service(*pair) for pair in self._services)
        files = used_files.described(self._guest.spec, self._used, self._progress)
        return replace(self._work, services=services, files=files)

    async def _versioned_machine(self) -> str:
        """Its machine type with a version, which later QEMUs keep as it is."""
        machine = self._guest.spec.qemu.machine or self._vm.starter.qemu.machine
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


AnySaver = CheckpointSaver | OffCheckpointSaver
