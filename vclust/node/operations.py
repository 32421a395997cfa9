"""What a launcher can ask of one host's ranks: services, power, saving and rewinding."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoints import margin, store
from ..images.blobs import Progress
from ..jobs.shared_storage import CHOOSE_ANOTHER, check_shared
from ..model.definition import vm_name
from ..model.errors import Cause, UsageError, VclustError
from ..protocol import calls, vm_calls
from ..protocol.inspection_calls import InspectionCalls
from ..protocol.net_calls import HostNetCalls
from ..protocol.peer import SendUpdate
from ..protocol.usage_calls import MeasureUsage
from ..system.files import remove_tree
from . import messages, network, usage
from .commands import services
from .control import Calls, ControlServer
from .steps import AT_ONCE, each, reserve_all, writing
from .vm import debugging, power
from .vm.rank import VmRank
from .vm.saving.checkpoint import AnySaver, bytes_to_write, saver_for
from .vm.saving.image import ImageSaver
from .vm.saving.watchdog import watched
from .vm.snapshots.steps import SnapshotSteps

T = TypeVar("T")

_OUTPUT_SECONDS = 60
_UNDOING = messages.EndCheckpoint | messages.DropSnapshot | messages.EndRewind


class Operations:
    def __init__(self, server: ControlServer) -> None:
        self._server = server
        self._node, self._ranks = server.node, server.ranks
        self._speed = 0.0  # of the directory in which the job saves itself
        # The checkpoint that is under way, whose steps take turns.
        self._turn = asyncio.Lock()
        self._begun = AsyncExitStack()
        self._savers: list[AnySaver] = []
        self._progress = Progress()
        self._unsealed: Path | None = None
        self._snapshots = SnapshotSteps(server, self._vm)

    async def carry_out(self, call: Calls, send_update: SendUpdate) -> Sequence[object]:
        node, ranks = self._node, {number: self._ranks[number] for number in call.ranks}
        match call:
            case calls.StartService(service=service):
                taken = [
                    it for it in ranks.items() if not (call.is_for_all and it[1].reason_to_skip)
                ]
                starts = (services.start(node, *pair, service) for pair in taken)
                return await each(starts, len(ranks))
            case calls.ListServices(names=names, tags=tags):
                return [it.describe() for it in services.find(ranks.values(), names, tags)]
            case calls.StopServices(names=names, tags=tags):
                found = services.find(ranks.values(), names, tags)
                return await each((it.stop(call.signal, call.grace) for it in found), len(found))
            case calls.Reset():
                return await each(power.reset(vm) for vm in list(map(self._vm, ranks)))
            case calls.SaveDisk():
                work = self._save(call, progress := Progress())
                work = writing(work, call.directory, progress, send_update)
                return [await watched(work, node, list(map(self._vm, ranks)))]
            case messages.MeasureVms():
                return [await self._measure(call)]
            case vm_calls.SwitchPower(verb=verb):
                vms = list(map(self._vm, ranks))
                await each((power.switch(vm, verb, node.plan.grace) for vm in vms), len(vms))
                return [vm_calls.Reported(it, ranks[it].change_count) for it in ranks]
            case vm_calls.SkewClock(offset=offset):
                vms = list(map(self._vm, ranks))
                return await each((power.skew_clock(vm, offset) for vm in vms), len(vms))
            case MeasureUsage():
                return await usage.measure(node, self._server.network, ranks)
            case _ if isinstance(call, HostNetCalls):
                return await network.carry_out(node, self._server.network, call)
            case _ if isinstance(call, InspectionCalls):
                looks = (
                    debugging.carry_out(node, it, self._vm(it), call, send_update) for it in ranks
                )
                return await each(looks)
            case _:
                vms = [it for it in ranks.values() if isinstance(it, VmRank)]
                is_undoing = isinstance(call, _UNDOING)
                return await watched(self._in_turn(call, send_update), node, vms, is_undoing)

    async def close(self) -> None:
        """Undo whatever is unfinished, as the connection has ended."""
        await self._snapshots.undo()
        await self.undo()

    async def undo(self) -> list[str]:
        """End any checkpoint. Return what went wrong as its VMs went on."""
        savers, self._savers = self._savers, []
        try:
            await self._begun.aclose()
        finally:
            if unsealed := self._unsealed:
                self._unsealed = None
                await asyncio.to_thread(store.discard, unsealed)
        return [saver.error_text for saver in savers if saver.error_text][:10]

    async def _save(self, call: calls.SaveDisk, progress: Progress) -> calls.SavedDisk:
        hint = "Set `image-dir` in config.yaml to a place that is."
        staged = await self._shared(call.directory, hint)
        saver = ImageSaver(self._node, call.ranks[0], self._vm(call.ranks[0]), progress)
        try:
            return await saver.save(staged, list(map(Path, call.near)))
        except BaseException:
            await asyncio.to_thread(remove_tree, staged)
            raise

    async def _measure(self, call: messages.MeasureVms) -> float:
        size = sum(bytes_to_write(self._vm(rank)) for rank in call.ranks)
        if not self._speed:  # on all hosts at once, as they would write
            directory = await self._shared(call.directory)
            self._speed = await asyncio.to_thread(margin.speed_of, directory)
        return size / self._speed

    async def _in_turn(
        self, step: messages.CheckpointSteps | messages.SnapshotSteps, send: SendUpdate
    ) -> Sequence[object]:
        async with self._turn:
            if isinstance(step, messages.SnapshotSteps):
                return await self._snapshots.carry_out(step, send)
            return await self._step(step, send)

    async def _step(self, step: messages.CheckpointSteps, send: SendUpdate) -> Sequence[object]:
        savers, count, directory = self._savers, len(step.ranks), self._unsealed

        async def write_each(work: Iterable[Coroutine[Any, Any, T]], at_once: int) -> list[T]:
            return await writing(each(work, at_once), str(directory), self._progress, send)

        match step:
            case messages.CheckVms():
                self._unsealed = await self._shared(step.directory)
                self._progress = Progress()
                facts = self._progress, self._unsealed, step.goes_on
                savers = [saver_for(self._node, r, self._vm(r), *facts) for r in step.ranks]
                self._savers = savers
                return await each((saver.check() for saver in savers), count)
            case messages.EndCheckpoint():
                return await self.undo()
            case messages.RetireVms() if savers:
                for saver in savers:
                    saver.retire()
            case messages.PrepareVms() if savers:
                await reserve_all(self._begun, [saver.reserved() for saver in savers])
                await write_each((saver.prepare() for saver in savers), count)
            case messages.HoldVms() if savers:
                await each((saver.hold() for saver in savers), count)
                await self._deliver_output()
            case messages.CaptureVms() if savers:
                runner = self._server.runner
                await runner.settle()
                await each((it.pause(runner.attempts_on(it.rank)) for it in savers), count)
                await write_each((saver.capture() for saver in savers), AT_ONCE)
            case messages.ResumeVms() if savers:
                await each((saver.go_on() for saver in savers), count)
            case messages.WriteVms() if directory:
                return await write_each((saver.write() for saver in savers), AT_ONCE)
            case messages.SealFiles() if directory:
                self._unsealed = None
            case _:
                raise VclustError(
                    "the checkpoint was undone, as its connection was lost.", cause=Cause.HOST
                )
        return []

    async def _deliver_output(self) -> None:
        try:
            await asyncio.wait_for(self._server.clients.flush(), _OUTPUT_SECONDS)
        except TimeoutError:
            raise VclustError(
                f"the output of its script or tasks was not written within {_OUTPUT_SECONDS} s.",
                cause=Cause.CLIENT,
            ) from None

    def _vm(self, rank: int) -> VmRank:
        vm = self._ranks[rank]
        if not isinstance(vm, VmRank):
            raise UsageError(f"{vm_name(rank)} is a host rank, not a VM.")
        return vm

    async def _shared(self, directory: str, hint: str = CHOOSE_ANOTHER) -> Path:
        host = self._node.placement.host(min(self._ranks))
        await asyncio.to_thread(check_shared, path := Path(directory), host, hint)
        return path
