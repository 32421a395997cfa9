"""What saving a VM as an image and saving it in a checkpoint have in common."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from ....guest import faults
from ....images import blobs
from ....model.definition import vm_name
from ....model.errors import VclustError
from ....vm.virtiofsd import TO_INSTALL
from ...commands.channel import InternalCommand
from ...rank import Node
from ..rank import VmRank

T = TypeVar("T")
# With the default boot timeout. A longer one, for a slow host, stretches them as much.
_DEFAULT_BOOT_SECONDS = 60
_GUEST_SECONDS = 90
_ANSWER_SECONDS = 15


def stretched(node: Node, seconds: int) -> int:
    chosen = node.plan.request.boot_timeout or node.settings.boot_timeout
    return round(seconds * max(1, chosen / _DEFAULT_BOOT_SECONDS))


class VmSaver:
    """One save of one VM."""

    def __init__(self, node: Node, rank: int, vm: VmRank, progress: blobs.Progress) -> None:
        self._node = node
        self._name = vm_name(rank)
        self._progress = progress
        self._vm = vm
        self._guest, self._session = vm.running()
        self._resources = self._guest.resources

    async def _check_agent(self) -> None:
        seconds = stretched(self._node, _ANSWER_SECONDS)
        if self._session and not await self._session.answers(seconds):
            raise self._vm.guest_failure(f"{self._name} gave no answer for {seconds} s.")

    async def _in_time(self, work: Awaitable[T], verb: str) -> T:
        seconds = stretched(self._node, _GUEST_SECONDS)
        try:
            return await asyncio.wait_for(work, seconds)
        except TimeoutError:
            raise self._vm.guest_failure(
                f"{self._name} did not {verb} within {seconds} s."
            ) from None

    async def _see_through(
        self, internal_command: InternalCommand, verb: str, refusal: type[VclustError] = VclustError
    ) -> None:
        if error_text := await self._in_time(internal_command.error_text(), verb):
            status = internal_command.result and internal_command.result.status
            # Agents in older checkpoints and images have no such status, only the text.
            is_busy = status == faults.BUSY or error_text.endswith("is busy")
            message = f"{self._name}: {error_text}."
            if is_busy:
                raise refusal(message, f"End what uses it, and try again. {TO_INSTALL}")
            raise refusal(message, cause=self._vm.cause_of_failure)
