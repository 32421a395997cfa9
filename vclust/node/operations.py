"""What a client can ask of a node agent besides commands: services, reset, save, checkpoints.

One client's operations run in turn. When it leaves, what it has begun is undone.
"""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from ..guest import wire
from ..guest.link import Link
from ..guest.wire import Kind
from ..images.blobs import Progress
from ..model.definition import vm_name
from ..model.errors import UsageError, VclustError
from ..system.files import await_shared, remove_tree
from ..vm import checkpoint
from .commands import services
from .rank import Node, Rank
from .vm.rank import VmRank
from .vm.save import VmSaver

T = TypeVar("T")
_AT_ONCE = 4
_MAX_NAMED = 20
_PROGRESS_SECONDS = 0.5


class Operations:
    def __init__(self, node: Node, ranks: Mapping[int, Rank], client: Link) -> None:
        self._node = node
        self._ranks = ranks
        self._client = client
        self._requests: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._progress = Progress()
        self._begun = AsyncExitStack()
        self._prepared: dict[int, VmSaver] = {}
        self._unfinished: Path | None = None
        self.task = asyncio.create_task(self._serve())

    def submit(self, request: dict[str, Any]) -> None:
        self._requests.put_nowait(request)

    def abandon(self) -> None:
        if not self._progress.abandoned.is_set():
            self._progress.abandoned.set()
            self.task.cancel()

    async def _serve(self) -> None:
        try:
            async with self._begun:
                while True:
                    self._reply(**await self._answer(await self._requests.get()))
        finally:
            if self._unfinished:
                checkpoint.discard(self._unfinished)

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        beats = asyncio.create_task(self._beat())
        try:
            if request.pop("version") != wire.VERSION:
                raise VclustError(wire.OTHER_RELEASE)
            return {"result": await getattr(self, f"_do_{request.pop('name')}")(**request)}
        except VclustError as error:
            return {"error": str(error), "is_usage": isinstance(error, UsageError)}
        except OSError as error:
            place = request.get("directory", "its files")
            return {"error": f"cannot write {place}: {error.strerror or error}."}
        except Exception as error:
            return {"error": f"internal error: {error!r}"}
        finally:
            beats.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            self._reply(bytes=self._progress.bytes)

    def _reply(self, **message: Any) -> None:
        self._client.send(Kind.REPLY, 0, wire.encode(message))

    def _vm(self, rank: int) -> VmRank:
        vm = self._ranks[rank]
        if not isinstance(vm, VmRank):
            raise UsageError(f"{vm_name(rank)} is a host rank, not a VM.")
        return vm

    async def _shared(self, directory: str, advice: str) -> Path:
        path = Path(directory)
        if await asyncio.to_thread(await_shared, path):
            return path
        host = self._node.placement.host(min(self._ranks))
        raise UsageError(f"{path.parent} is not on storage that {host} shares.", advice)

    async def _do_start_service(self, ranks: list[int], service: dict[str, Any]) -> object:
        starts = (services.start(self._node, rank, self._ranks[rank], service) for rank in ranks)
        return await _each(starts, len(ranks))

    async def _do_list_services(self, ranks: list[int], **choice: list[str]) -> object:
        return [
            it.describe() for it in services.find(map(self._ranks.__getitem__, ranks), **choice)
        ]

    async def _do_stop_services(
        self, ranks: list[int], number: int, grace: float, **choice: list[str]
    ) -> object:
        found = services.find(map(self._ranks.__getitem__, ranks), **choice)
        return await _each((it.stop(number, grace) for it in found), len(found))

    async def _do_reset(self, ranks: list[int]) -> None:
        await _each(vm.reset() for vm in list(map(self._vm, ranks)))

    async def _do_save(self, ranks: list[int], directory: str, near: list[str]) -> object:
        staged = await self._shared(directory, "Set `image-dir` in config.yaml to a place that is.")
        keeping = VmSaver(self._node, ranks[0], self._vm(ranks[0]), self._progress)
        try:
            return await keeping.save_disk(staged, list(map(Path, near)))
        except BaseException:
            remove_tree(staged)
            raise

    async def _do_check(self, ranks: list[int], directory: str) -> object:
        """No VM on any host is held for a checkpoint before all have passed this."""
        self._unfinished = await self._shared(directory, "Choose a place that is.")
        self._prepared = {r: VmSaver(self._node, r, self._vm(r), self._progress) for r in ranks}
        found = await _each((vm.check() for vm in self._prepared.values()), len(ranks))
        titles = [title for of_vm in found for title in of_vm]
        return {"commands": titles[:_MAX_NAMED], "count": len(titles)}

    async def _do_prepare(self, ranks: list[int]) -> object:
        exits = [AsyncExitStack() for _ in ranks]
        self._begun.push_async_callback(lambda: _each((it.aclose() for it in exits), len(exits)))
        pairs = zip(exits, self._prepared.values(), strict=True)
        await _each((it.enter_async_context(vm.prepared()) for it, vm in pairs), len(ranks))
        return self._node.plan.request

    async def _do_pause(self, ranks: list[int]) -> None:
        await _each((vm.pause() for vm in self._prepared.values()), len(ranks))

    async def _do_write(self, ranks: list[int], directory: str) -> object:
        saved = await _each(self._prepared[rank].write(Path(directory)) for rank in ranks)
        return [vm.to_json() for vm in saved]

    async def _do_seal(self, ranks: list[int]) -> None:
        """The client is about to commit, so the files are no longer this host's to remove."""
        self._unfinished = None

    async def _do_continue(self, ranks: list[int]) -> object:
        await self._begun.aclose()
        return [vm.error_text for vm in self._prepared.values() if vm.error_text][:10]

    async def _do_retire(self, ranks: list[int]) -> None:
        for vm in self._prepared.values():
            vm.retire()
        self._node.tell(event="checkpointed")


async def _each(work: Iterable[Coroutine[Any, Any, T]], at_once: int = _AT_ONCE) -> list[T]:
    """When this returns or raises, none of it runs any more."""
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
