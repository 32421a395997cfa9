"""What a checkpoint and a snapshot have in common: holding a VM still, and letting it go on."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from ....guest.command import GUEST_SCRIPT, Command
from ....images import blobs
from ....model.errors import UsageError, VclustError
from ....model.service import HEALTHCHECK_MARK
from ....model.shell import ANY_SHELL
from ....model.states import VmState
from ....model.text import quoted
from ....protocol.envelope import Notice
from ....system.loop import in_background, uninterrupted
from ....vm.boot.hostfs import HostfsBoot
from ....vm.devices import HostDevice, Share
from ....vm.spec import VmSpec
from ....vm.virtiofsd import TO_INSTALL
from ...commands.channel import InternalCommand
from ...commands.session import Session
from ...rank import BUILT_IN, Node
from ..rank import VmRank
from . import disks
from .saver import VmSaver, stretched

_STALL_SECONDS = 60


class WholeVmSaver(VmSaver):
    """Saves a VM that is on. A paused one runs for the steps that need its agent."""

    _occasion = "the checkpoint"

    def __init__(self, node: Node, rank: int, vm: VmRank, progress: blobs.Progress) -> None:
        super().__init__(node, rank, vm, progress)
        self.rank = rank
        self._state = vm.state
        self._stall_seconds = stretched(node, _STALL_SECONDS)
        self._is_paused = self._is_held = self._is_woken = False
        self._unmounting: InternalCommand | None = None
        self._unbroken: asyncio.Task[None] | None = None
        self.error_text = ""  # from going on

    async def check(self) -> list[str]:
        """Check that it can be saved, without disturbing it. Return the commands that are lost."""
        spec, session = self._guest.spec, self._session
        _refuse_host_devices(self._name, spec)
        self._vm.check_untroubled("Reset or kill it, and try again.")
        if self._guest.qemu.is_stopped and self._state is not VmState.PAUSED:
            raise UsageError(f"{self._name} is held by gdb or its monitor.", "Let it run on first.")
        is_hostfs = isinstance(spec.boot, HostfsBoot)
        if is_hostfs and not all(share.can_migrate for share in spec.all(Share)):
            raise UsageError(f"{self._name} has its host's system as a mount.", TO_INSTALL)
        if not all(device.can_be_saved for device in spec.devices):
            paths = ", ".join(mount.guest for mount in spec.mounts)
            raise UsageError(
                f"{self._name} has {paths} through virtiofs, and its host cannot save such a VM.",
                TO_INSTALL,
            )
        if not session:
            return []
        if self._state is not VmState.PAUSED:
            await self._check_agent()
            await self._in_time(session.has_mounts.wait(), "get its mounts back from the last save")
        commands = (channel.command for channel in session.commands)
        lost = (it for it in commands if not (it.key and session.can_keep_commands))
        return [f"{self._name}: {title}" for it in lost if (title := _title(it))]

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """The block for all further steps. Afterwards it goes on, unless it is retired."""
        self._check_still_up()
        with self._vm.reserved():
            try:
                yield
            finally:
                await uninterrupted(self._let_go())

    async def prepare(self) -> None:
        if self._state is VmState.PAUSED:
            self._is_woken = True
            await self._guest.qemu.execute("cont")
        await self._without_break(disks.merge(self._guest))

    async def hold(self) -> None:
        if self._session:
            self._check_still_up()
            self._is_held = True
            await self._in_time(self._session.quieten(), "hold its commands")

    async def go_on(self) -> None:
        await self._without_break(self._go_on())

    async def _without_break(self, work: Coroutine[Any, Any, None]) -> None:
        """Do work that must not be cut short.

        If the step is cancelled, only this VM waits for its end. So one that hangs holds no other.
        """
        self._unbroken = asyncio.create_task(work)
        await asyncio.shield(self._unbroken)

    async def _let_go(self) -> None:
        if self._unbroken:
            await asyncio.gather(self._unbroken, return_exceptions=True)
        await self._end()

    async def _go_on(self) -> None:
        is_paused, is_held, is_woken = self._is_paused, self._is_held, self._is_woken
        self._is_paused = self._is_held = self._is_woken = False
        try:
            if is_paused:
                await self._guest.qemu.unpause()
            if self._session and is_held and self._session.has_greeted:
                await self._resume(self._session)
            if is_woken and self._vm.state is VmState.PAUSED:
                await self._guest.qemu.execute("stop")
        except VclustError as error:
            self._fail(error)
        finally:
            if self._session:
                self._session.let_through()

    async def _make_savable(self) -> None:
        """Unmount its 9p shares, if QEMU has objections."""
        qemu, session = self._guest.qemu, self._session
        reasons = (await qemu.execute("query-migrate")).get("blocked-reasons")
        if session and reasons:
            self._check_still_up()
            self._is_held = True
            session.hold()
            self._unmounting = session.unmount()
            await self._see_through(self._unmounting, "unmount", UsageError)
            reasons = (await qemu.execute("query-migrate")).get("blocked-reasons")
        if reasons:
            raise UsageError(f"QEMU cannot save {self._name}: {'; '.join(reasons)}.")

    def _check_still_up(self) -> None:
        is_same = self._vm.present() == (self._guest, self._session)
        if not is_same or self._vm.state is not self._state:
            raise self._vm.guest_failure(
                f"{self._name} went down or was paused while it was being saved."
            )

    async def _end(self) -> None:
        await self.go_on()

    def _fail(self, error: VclustError) -> None:
        self.error_text = f"after {self._occasion}, {error}"
        if self._session and not self._session.has_mounts.is_set():
            self.error_text += " Commands wait for its mounts, which `vclust reset` brings back."
        self._node.tell(Notice(self.error_text))

    async def _resume(self, session: Session) -> None:
        """Set its clock, and mount its shares again. An unmounting is not awaited twice."""
        session.let_guest_speak()
        if not self._unmounting:
            await self._in_time(session.set_clock(), "set its clock")
        elif self._unmounting.channel.finished:
            await self._see_through(session.resume(), "remount")
        else:
            in_background(self._resume_after(self._unmounting, session))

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


def _refuse_host_devices(name: str, spec: VmSpec) -> None:
    if lent := [address for device in spec.all(HostDevice) for address in device.addresses]:
        raise UsageError(
            f"{name} has its host's PCI device {', '.join(lent)}, whose state cannot be saved.",
            "`vclust save` can keep its disk as an image.",
        )


def _title(command: Command) -> str:
    """How to name a command to the user, or nothing if it has no result to lose."""
    if command.argv[0].startswith(BUILT_IN) or HEALTHCHECK_MARK in command.env:
        return ""
    if "VCLUST_SERVICE" in command.env:
        return f"service {command.env['VCLUST_SERVICE']}"
    if "VCLUST_TASK_ID" in command.env:
        return f"task {command.env['VCLUST_TASK_ID']}"
    if GUEST_SCRIPT in " ".join(command.argv):
        return "the -b script"
    return quoted(command.argv[-1] if command.argv[:-1] == ANY_SHELL else " ".join(command.argv))


class OffVmSaver:
    """Stands in for a VM that is off, whose disks hold still by themselves."""

    def __init__(self, rank: int, vm: VmRank) -> None:
        self.rank = rank
        self._vm = vm
        self._state = vm.state
        self.error_text = ""

    async def check(self) -> list[str]:
        _refuse_host_devices(self._vm.name, self._vm.starter.spec)
        self._vm.check_disks_whole()
        return []

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        if not self._vm.state.is_off:
            raise VclustError(f"{self._vm.name} was started while it was being saved.")
        with self._vm.reserved():
            await self._vm.starter.close_guest()
            yield

    async def prepare(self) -> None:
        pass

    async def hold(self) -> None:
        pass

    async def go_on(self) -> None:
        pass
