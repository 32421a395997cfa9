"""What a launcher can ask of one host's ranks: services, reset, save, a checkpoint's steps."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from ..images.blobs import Progress
from ..model.definition import vm_name
from ..model.errors import UsageError, VclustError
from ..protocol import calls
from ..protocol.envelope import Working
from ..protocol.peer import SendUpdate
from ..system.files import await_shared, remove_tree
from ..vm import checkpoint
from . import messages
from .commands import services
from .rank import Node, Rank
from .vm.rank import VmRank
from .vm.save import VmSaver

T = TypeVar("T")

_AT_ONCE = 4
_PROGRESS_SECONDS = 0.5


class Operations:
    def __init__(self, node: Node, ranks: Mapping[int, Rank]) -> None:
        self._node = node
        self._ranks = ranks
        # The checkpoint that is under way, whose steps take turns.
        self._turn = asyncio.Lock()
        self._begun = AsyncExitStack()
        self._savers: list[VmSaver] = []
        self._progress = Progress()
        self._unsealed: Path | None = None

    async def carry_out(
        self, call: calls.RankCalls | messages.CheckpointSteps, send_update: SendUpdate
    ) -> Sequence[object]:
        node, ranks = self._node, {number: self._ranks[number] for number in call.ranks}
        match call:
            case calls.StartService(service=service):
                starts = (services.start(node, *pair, service) for pair in ranks.items())
                return await _each(starts, len(ranks))
            case calls.ListServices(names=names, tags=tags):
                return [it.describe() for it in services.find(ranks.values(), names, tags)]
            case calls.StopServices(names=names, tags=tags):
                found = services.find(ranks.values(), names, tags)
                return await _each((it.stop(call.signal, call.grace) for it in found), len(found))
            case calls.Reset():
                return await _each(vm.reset() for vm in list(map(self._vm, ranks)))
            case calls.SaveDisk():
                work = self._save(call, progress := Progress())
                return [await _writing(work, call.directory, progress, send_update)]
            case _:
                async with self._turn:
                    return await self._step(call, send_update)

    async def undo(self) -> list[str]:
        """End any checkpoint. Return what went wrong as its VMs went on."""
        savers, self._savers = self._savers, []
        try:
            await self._begun.aclose()
        finally:
            if unsealed := self._unsealed:
                self._unsealed = None
                await asyncio.to_thread(checkpoint.discard, unsealed)
        return [saver.error_text for saver in savers if saver.error_text][:10]

    async def _save(self, call: calls.SaveDisk, progress: Progress) -> calls.SavedDisk:
        hint = "Set `image-dir` in config.yaml to a place that is."
        staged = await self._shared(call.directory, hint)
        saver = VmSaver(self._node, call.ranks[0], self._vm(call.ranks[0]), progress)
        try:
            return await saver.save_disk(staged, list(map(Path, call.near)))
        except BaseException:
            await asyncio.to_thread(remove_tree, staged)
            raise

    async def _step(self, step: messages.CheckpointSteps, send: SendUpdate) -> Sequence[object]:
        savers, count, directory = self._savers, len(step.ranks), self._unsealed
        match step:
            case messages.CheckVms():
                self._unsealed = await self._shared(step.directory, "Choose a place that is.")
                self._progress = progress = Progress()
                self._savers = [VmSaver(self._node, r, self._vm(r), progress) for r in step.ranks]
                return await _each((saver.check() for saver in self._savers), count)
            case messages.ResumeVms():
                return await self.undo()
            case messages.RetireVms() if savers:
                for saver in savers:
                    saver.retire()
            case messages.PrepareVms() if savers:
                exits = [AsyncExitStack() for _ in savers]
                self._begun.push_async_callback(lambda: _each((it.aclose() for it in exits), count))
                pairs = zip(exits, savers, strict=True)
                await _each((it.enter_async_context(vm.prepared()) for it, vm in pairs), count)
            case messages.PauseVms() if savers:
                await _each((saver.pause() for saver in savers), count)
            case messages.WriteVms() if directory:
                work = _each(saver.write(directory) for saver in savers)
                return await _writing(work, str(directory), self._progress, send)
            case messages.SealFiles() if directory:
                self._unsealed = None
            case _:
                raise VclustError("the checkpoint was undone, as its connection was lost.")
        return []

    def _vm(self, rank: int) -> VmRank:
        vm = self._ranks[rank]
        if not isinstance(vm, VmRank):
            raise UsageError(f"{vm_name(rank)} is a host rank, not a VM.")
        return vm

    async def _shared(self, directory: str, hint: str) -> Path:
        path = Path(directory)
        if await asyncio.to_thread(await_shared, path):
            return path
        host = self._node.placement.host(min(self._ranks))
        raise UsageError(f"{path.parent} is not on storage that {host} shares.", hint)


async def _writing(
    work: Coroutine[Any, Any, T], directory: str, progress: Progress, send_update: SendUpdate
) -> T:
    """Report how much `work` has written. If this is cancelled, its threads stop too."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_PROGRESS_SECONDS))[0]:
            send_update(Working(written=progress.bytes))
        return task.result()
    except OSError as error:
        raise VclustError(f"cannot write {directory}: {error.strerror or error}.") from None
    finally:
        if task.cancel():
            progress.abandoned.set()
            await asyncio.gather(task, return_exceptions=True)


async def _each(work: Iterable[Coroutine[Any, Any, T]], at_once: int = _AT_ONCE) -> list[T]:
    """Do all of the work, a few at a time. None of it runs on after this returns or raises."""
    turn, results = asyncio.Semaphore(at_once), []

    async def in_turn(one: Coroutine[Any, Any, T]) -> T:
        with closing(one):
            async with turn:
                return await one

    for result in await asyncio.gather(*map(in_turn, work), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
