"""A QEMU process together with the agent inside it."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from ...guest.wire import ProtocolError
from ...model.errors import VclustError
from ...model.states import VmState
from ...system import spawn
from ...vm.console import Console
from ...vm.qemu.command_line import Sockets, command_line
from ...vm.qemu.process import QemuFailed, QemuProcess
from ..commands.session import Session
from ..rank import Node
from .panics import LastWords, Stall
from .resources import VmResources

T = TypeVar("T")
_DOUBT_SECONDS = 5  # for the rest of an oops, and for a guest that has only quoted one


class Reset(VclustError):
    """With a `stall`, a panic has caused it."""

    def __init__(self, stall: Stall | None) -> None:
        super().__init__(f"it {stall.reason if stall else 'crashed or rebooted'}.")
        self.stall = stall


class Stalled(VclustError):
    def __init__(self, stall: Stall) -> None:
        super().__init__(f"it {stall.reason}.")
        self.stall = stall


class PoweredOff(VclustError):
    pass


class Refusal(VclustError):
    """The guest has booted, and says why it cannot be set up."""


class Guest:
    """With `is_incoming`, it is to be a clone, or restored. It owns its assembly."""

    def __init__(
        self,
        node: Node,
        assembly: VmResources,
        name: str,
        console: Console,
        cpus: Sequence[int] = (),
        is_incoming: bool = False,
    ) -> None:
        def arguments(sockets: Sockets) -> list[str]:
            argv = command_line(assembly.hardware, name, sockets, assembly.ends)
            return argv + ["-incoming", "defer"] * is_incoming

        self.assembly = assembly
        self.design = assembly.hardware.design
        self.console = console
        self.awaited = "its agent did not answer"
        self._events: deque[str] = deque()
        self._woken = asyncio.Event()
        self.is_closed = False
        self._last_words = LastWords()
        self._doubt: asyncio.Task[None] | None = None
        fds = assembly.ends.fds
        with assembly.guard() as confine:
            self.qemu = QemuProcess(
                node.children, arguments, console, self._on_event, fds, cpus, confine
            )
        self.session = Session(self.qemu.agent, node.plan.grace, self._on_event)
        console.listeners.add(self._hear)
        assembly.hand_over()

    async def reset(self) -> None:
        await self.qemu.execute("system_reset")
        if self.qemu.stopped_by:
            self.qemu.stopped_by = ""
            await self.qemu.execute("cont")
        self._on_event("RESET")

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work`, but raise if the VM resets, stalls, powers off or fails first."""
        task, woken = asyncio.create_task(work), asyncio.create_task(self._woken.wait())
        try:
            await asyncio.wait([task, woken], return_when=asyncio.FIRST_COMPLETED)
        finally:
            woken.cancel()
            interrupted = task.cancel()
        if not interrupted:
            try:
                return task.result()
            except ProtocolError as fault:
                raise VclustError(f"its agent broke the protocol: {fault}.") from None
        event = self._events.popleft()
        if not self._events:
            self._woken.clear()
        if event in ("RESET", "HANGUP"):
            stall = self._take_last_words()
            raise Reset(stall if stall and stall.state is VmState.PANICKED else None)
        if event == "DIED":
            raise Stalled(self._take_last_words() or Stall(VmState.HALTED, "has halted"))
        if event == "STOPPED":
            cause, _, said = self.qemu.stopped_by.partition("\n")
            raise Stalled(
                Stall(VmState.STOPPED, f"was stopped by QEMU: {cause.rstrip(':.')}", said)
            )
        if event == "POWEROFF":
            raise PoweredOff("it powered off.")
        if event == "EXIT":
            raise QemuFailed(self.qemu.describe_exit())
        raise VclustError(event)

    @asynccontextmanager
    async def booting(self, deadline: float, seconds: float) -> AsyncIterator[None]:
        """Add a deadline, and the end of the console to any failure of the guest."""
        try:
            async with asyncio.timeout_at(deadline):
                yield
            return
        except (QemuFailed, Refusal):
            raise
        except TimeoutError:
            fault = f"{self.awaited} within {seconds:g} s (see --boot-timeout)."
        except VclustError as error:
            fault = str(error)
        self.qemu.drain()
        if self.console.tail.strip():
            raise VclustError(
                f"{fault} Its console ends with{spawn.excerpt(self.console.tail, 25)}"
            )
        raise VclustError(f"{fault} Its console is empty.")

    async def close(self) -> None:
        self.is_closed = True
        self.console.listeners.discard(self._hear)
        self._take_last_words()
        self.session.close()
        await self.qemu.stop()
        self.assembly.close()
        if self.qemu.network >= 0:
            os.close(self.take_network())

    def take_network(self) -> int:
        fd, self.qemu.network = self.qemu.network, -1
        return fd

    def _hear(self, data: bytes) -> None:
        if self._last_words.hear(data):
            self._doubt = asyncio.create_task(self._confirm_death())

    async def _confirm_death(self) -> None:
        if not self.session.has_greeted:
            await asyncio.sleep(_DOUBT_SECONDS)
        elif await self.session.proves_alive(_DOUBT_SECONDS):
            self._last_words.take()
            return
        self._on_event("DIED")

    def _take_last_words(self) -> Stall | None:
        self.qemu.drain()
        if self._doubt:
            self._doubt.cancel()
        if "DIED" in self._events:
            self._events.remove("DIED")
            if not self._events:
                self._woken.clear()
        return self._last_words.take()

    def _on_event(self, event: str) -> None:
        # A closed connection is empty, and followed by EXIT. Resets in a row count once.
        is_news = event not in ("", *self._events) and (event != "HANGUP" or self.design.layers)
        if is_news:
            self._events.append(event)
            self._woken.set()
