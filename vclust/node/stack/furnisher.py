"""Has a service's VM furnished after each boot, and keeps its copies of files current."""

import asyncio

from ...guest import wire
from ...guest.command import Command
from ...model.errors import VclustError
from ...model.stack.project import StackService
from ...vm.spec import VmSpec
from ..rank import Node, Rank
from . import files, furnishing
from .inside import run_inside


class Furnisher:
    def __init__(
        self, rank: Rank, node: Node, number: int, service: StackService, spec: VmSpec
    ) -> None:
        self._rank, self._service = rank, service
        self._facts = node, number, service, spec

    async def run(
        self, is_done: bool, is_due: asyncio.Event | None, finished: asyncio.Event
    ) -> None:
        """Furnish the VM.

        Its mounts wait until it `is_due`, so that what it depends on fills a volume first.
        """
        copied, sent, order = furnishing.copied_files(self._service), {}, None
        if not is_done and self._service.needs_furnishing:
            sent = await asyncio.to_thread(files.stamps, copied)
            order = await asyncio.to_thread(furnishing.order_for, *self._facts)
        if is_due:
            if order and any(volume["users"] for volume in order["volumes"]):
                await self._send(order | {"only_serves": True})
            await is_due.wait()
        if order:
            await self._send(order | {"only_serves": False})
        finished.set()
        await files.keep_current(copied, sent, self._renew)

    async def _send(self, order: furnishing.Fields) -> None:
        command = Command(["vclust:furnish"], {})
        result, said = await run_inside(self._rank, command, wire.encode(order))
        if result.status:
            raise VclustError(said or result.reason)

    async def _renew(self, number: int, content: bytes) -> None:
        await run_inside(self._rank, Command(["vclust:furnish", str(number)], {}), content)
