"""A rank that is a VM."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ...guest.command import CONSOLE, Command, Result
from ...model.definition import vm_name
from ...model.errors import Cause, UsageError, VclustError
from ...model.states import VmState
from ...protocol.envelope import Notice, Working
from ...protocol.events import VmCrashed, tell
from ...protocol.streams import DISPLAY
from ...system.debug_log import ignored
from ...vm.boot.cloud_init import CloudInitBoot
from ...vm.boot.method import Refusal, Reset
from ...vm.devices import Drive
from ...vm.panics import Stall
from ..commands.channel import Channel
from ..commands.joinable import SerialConsole
from ..commands.session import Session
from ..rank import Node, Rank, is_vclusts
from .guest import Guest, PoweredOff, Stalled
from .starter import Starter

_NO_AGENT = "has no agent, as cloud-init has not run in it; use `vclust console`"


class VmRank(Rank):
    """Follows a VM through reboots and crashes. Each time that it is on is one `life`."""

    def __init__(self, node: Node, rank: int, starter: Starter) -> None:
        super().__init__(node, rank)
        self.name = vm_name(rank)
        self.starter = starter
        self.turn = asyncio.Lock()  # of whoever changes its power
        self._serial = SerialConsole(starter.console, self._type)
        self._unreserved = asyncio.Event()
        self._unreserved.set()
        self._last_stall: Stall | None = None
        self._is_settled = True  # it holds no data that its drives lack
        self._is_to_pause = False  # as soon as it is ready
        self.shutdown: asyncio.Future[str] | None = None  # its last, with what went wrong
        self.drive_fault = ""  # once it has stopped: why they may lack some

    def adapt(self, command: Command) -> Command:
        command = super().adapt(command)
        if is_vclusts(command):  # it runs as root, in root's home, in any guest
            return command._replace(caller_env=None, caller_cwd=None)
        return self.starter.spec.boot.adapt(command)

    def open(self, channel: Channel) -> None:
        if channel.command.argv[0] == CONSOLE and not self._gone:
            self._serial.admit(channel)
        elif channel.command.argv[0] == DISPLAY and channel.has_client:
            from .inspection.screen import show_screen

            show_screen(self, channel)
        elif self.state is VmState.PAUSED and channel.has_client and not channel.command.key:
            channel.finish(Result.lost("is paused"))
        else:
            super().open(channel)

    def _type(self, data: bytes) -> None:
        if self.starter.guest:
            self.starter.guest.qemu.type(data)

    @property
    def is_shutting_down(self) -> bool:
        return bool(self.shutdown and not self.shutdown.done())

    @property
    def reason_to_skip(self) -> str:
        if self.state is VmState.PAUSED:
            return "is paused"
        if self.state.is_on_purpose:
            return self._gone
        return "is shutting down" if self.is_shutting_down else ""

    @property
    def is_held(self) -> bool:
        """Whether its user has stopped its CPUs: by a pause, in gdb, or through its monitor."""
        if self._gone or self.trouble or not (guest := self.starter.guest) or guest.is_closed:
            return False
        return self.state is VmState.PAUSED or guest.qemu.is_stopped

    def present(self) -> tuple[Guest, Session | None]:
        """Its last guest, and any session, once it has started."""
        assert self.starter.guest
        return self.starter.guest, self._session

    def running(self, is_up: bool = True) -> tuple[Guest, Session | None]:
        """Its guest, and any session. Raise if it is off, or if it boots and must be up."""
        self.check_unreserved()
        if is_up and self.is_shutting_down:
            raise VclustError(f"{self.name} is shutting down.")
        guest, is_idle = self.starter.guest, self._unable or self.trouble
        is_booting = not is_idle and (not self._session or self._session.leaving)
        if self._gone or not guest or guest.is_closed or (is_up and is_booting):
            hint = f"`vclust vm start {self.name}` starts it." if self.state.is_off else ""
            cause = Cause.VM_LOST if self._gone else None
            raise VclustError(f"{self.name} {self._gone or 'is booting'}.", hint, cause)
        return guest, self._session

    @property
    def cause_of_failure(self) -> Cause:
        """The cause to give when its guest has not done as it was told."""
        return Cause.VM_LOST if self.state.is_off else Cause.GUEST

    def guest_failure(self, message: str, hint: str = "") -> VclustError:
        return VclustError(message, hint, self.cause_of_failure)

    def check_state(self, wanted: VmState) -> None:
        """Raise unless a start or a rewind has brought it to that state."""
        if self.state is not wanted:
            cause = Cause.VM_LOST if self.state.is_on_purpose else self.cause
            raise VclustError(f"{self.name} {self.reason.rstrip('.')}.", cause=cause)

    def check_untroubled(self, hint: str = "`vclust reset` and `vclust vm kill` end that.") -> None:
        if self.trouble:
            raise UsageError(f"{self.name} {self.trouble}.", hint, Cause.GUEST)

    def check_disks_whole(self) -> None:
        if self.starter.storage.is_torn:
            raise UsageError(f"a rewind has left {self.name}'s disks half done.", "Rewind again.")

    async def await_unreserved(self) -> None:
        while not self._unreserved.is_set():
            await self._unreserved.wait()

    def check_unreserved(self) -> None:
        if not self._unreserved.is_set():
            raise VclustError(
                f"{self.name} is being saved, dumped or rewound.", "Try again when that is done."
            )

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep the VM for one client, who saves, dumps or rewinds it."""
        self.check_unreserved()
        self._unreserved.clear()
        try:
            yield
        finally:
            self._unreserved.set()

    async def reset(self) -> None:
        guest, _ = self.running(is_up=False)
        self._lose_session("was reset")
        await guest.reset()

    def retire(self) -> None:
        """Note that the VM is paused, and is never to run again."""
        self._gone, self._is_settled = "was saved as a checkpoint", True
        self._lose_commands(self._gone)

    # What power.py and the snapshots do with its lives.

    async def interrupt(self, reason: str) -> None:
        """Stop following it, and lose its commands. New ones wait for its next life."""
        await self.end_life()
        self.drop_work(reason)

    def drop_work(self, reason: str, keeps_service: bool = True) -> None:
        """If it `keeps_service`, its Compose file's starts again with its next boot."""
        self._gone = self.trouble = self._unable = ""
        self.has_panicked = self._is_to_pause = False
        self._lose_commands(reason)
        if self.own_service and not keeps_service:
            self.own_service.forget()
        elif self.own_service and not self.own_service.result:
            self.own_service.set_back()

    async def leave_off(self, state: VmState, reason: str, is_earlier: bool = False) -> None:
        """After `interrupt`: end its QEMU, and refuse commands."""
        self._gone, self._is_settled = reason, True
        self.report(state, reason, is_earlier=is_earlier)  # first, so that tasks wait for it
        self._refuse_waiting(reason)
        await self._power_down()

    async def power_on(self) -> None:
        """A life on the disks that it has."""
        self._is_settled = not self.starter.spec.all(Drive)
        guest = await self.starter.power_on()
        is_ready = guest.session.has_greeted
        await self.follow(guest, partial(self._serve if is_ready else self._boot, guest))

    async def go_on(self, guest: Guest, has_agent: bool, state: VmState) -> None:
        """The rest of a life that has begun from a saved state."""
        self._is_to_pause = state is VmState.PAUSED
        await self.follow(guest, partial(self._serve, guest, has_agent))

    async def recover(self, guest: Guest) -> None:
        """A life for a guest that has not gone down as it was told to."""
        await self.follow(guest, partial(self._come_back, guest, None))

    async def follow(self, guest: Guest, step: Callable[[], Awaitable[None]]) -> None:
        """Begin with that step, and return when the guest has powered off."""
        await self.starter.binding.bind_threads(guest.qemu)
        self._is_settled = not guest.spec.all(Drive)
        while True:
            try:
                await step()
            except PoweredOff:
                self._is_settled = True
                return
            except Reset as reset:
                step = partial(self._come_back, guest, reset.stall)
            except Stalled as stalled:
                step = partial(self._stay_down, guest, stalled.stall)

    async def _run(self) -> None:
        node, starter = self._node, self.starter
        if service := node.service_of(self._rank):
            from ..stack.service import StackServiceRun

            self.own_service = StackServiceRun(node, self._rank, self, service, starter.spec)
            await self.own_service.prepare()
        if node.plan.saved:
            from .saving.restore import restore

            await restore(node, self._rank, self)
            return
        try:
            has_agent = await starter.start()
        except Stalled as held:  # by --on-panic pause
            step = partial(self._stay_down, self.present()[0], held.stall)
        else:
            step = partial(self._serve, self.present()[0], has_agent)
        await self.follow(self.present()[0], step)

    async def _serve(self, guest: Guest, has_agent: bool = True) -> None:
        if not has_agent:
            await self._do_without_agent(guest)
        if not guest.session.has_mounts.is_set():  # it went down in a checkpoint, or only seemed to
            guest.session.resume()
        await self._pause_if_due(guest)
        self._ready(guest.session, self._state_when_ready())
        await guest.watch(asyncio.Event().wait())

    async def _pause_if_due(self, guest: Guest) -> None:
        if self._is_to_pause:
            await guest.qemu.execute("stop")

    def _state_when_ready(self) -> VmState:
        is_paused, self._is_to_pause = self._is_to_pause, False
        return VmState.PAUSED if is_paused else VmState.RUNNING

    async def _come_back(self, guest: Guest, panic: Stall | None) -> None:
        if panic and guest.spec.debugging.on_panic == "fail":
            raise Stalled(panic)
        if panic:
            self._stall(panic)
            self._node.tell(VmCrashed(self._rank, panic.reason, panic.oops))
        self._lose_session("rebooted")
        self.trouble, self._is_settled = "", not guest.spec.all(Drive)
        if self.state is VmState.PAUSED:  # in the very moment
            await guest.qemu.execute("cont")
        self.report(VmState.BOOTING, "is rebooting")
        await self._boot(guest)

    async def _stay_down(self, guest: Guest, stall: Stall) -> None:
        """Wait until it is reset, as after a crash dump, or its agent answers after all."""
        policy = guest.spec.debugging.on_panic if stall.state is VmState.PANICKED else ""
        if policy in ("fail", "pause"):
            await guest.qemu.execute("stop")
        if policy == "fail":  # before its commands' end can be taken for the job's
            self._node.tell(VmCrashed(self._rank, stall.reason, stall.oops, is_fatal=True))
        self._stall(stall)
        self._lose_commands(stall.reason)
        # A first boot that is held is as far as the VM gets, so the job does not wait for more.
        self.report(stall.state, stall.reason, stall.oops, is_earlier=not self._has_run)
        if policy == "reboot":
            await guest.reset()
        await guest.watch(guest.greet())
        await self._serve(guest)

    def _stall(self, stall: Stall) -> None:
        self.trouble, self.has_panicked = stall.reason, stall.state is VmState.PANICKED
        self._last_stall = stall
        self._lose_session(stall.reason, stall.oops)

    async def _do_without_agent(self, guest: Guest) -> None:
        """Run with no agent, until one answers after all."""
        if isinstance(guest.spec.boot, CloudInitBoot) and not self._unable:
            self._node.tell(Notice(f"{self.name} {_NO_AGENT}"))
        await self._pause_if_due(guest)
        self._ready_without_agent(_NO_AGENT, self._state_when_ready())
        await guest.watch(guest.greet())
        await self._finish_again(guest, self.starter.deadline())

    async def _boot(self, guest: Guest) -> None:
        """Follow a boot after the first. It may power off or halt instead of coming up."""
        deadline, guest.awaited = self.starter.deadline(), "its agent did not answer"
        async with guest.booting(deadline, guest.spec.boot_timeout, (PoweredOff, Stalled)):
            if has_agent := await guest.spec.boot.find_agent(guest, deadline):
                await self._finish_again(guest, deadline)
        await self._serve(guest, has_agent)

    async def _finish_again(self, guest: Guest, deadline: float) -> None:
        """Set it up after a reboot. The job is under way, so a refusal is only a notice."""
        try:
            await guest.spec.boot.finish(guest, deadline)
        except Refusal as refusal:
            self._node.tell(Notice(f"{self.name}: {refusal}"))

    async def unpause_for_end(self) -> None:
        """Let a VM that is held still stop its services and write its drives."""
        if self.is_held:
            with ignored(VclustError):
                await self.present()[0].qemu.execute("cont")

    async def _wind_down(self) -> None:
        guest = self.starter.guest
        if self._is_settled or not guest:
            await super()._wind_down()
        elif guest.is_closed or (self.trouble and self._session):  # failed, or frozen
            self.drive_fault = f"it {self.trouble or self._gone}"
        else:
            from .shutdown import power_off

            on_wait = partial(tell, Working("shutting down the VMs that have drives"))
            grace, stall = self._node.plan.grace, self._last_stall if self.trouble else None
            self.drive_fault = await power_off(guest, self._session, stall, grace, on_wait)

    async def _power_down(self) -> None:
        self._serial.end(Result.lost(self._gone))
        if (guest := self.starter.guest) and guest.resources.unmerged:
            await self.await_unreserved()  # what it has written during a checkpoint is merged first
        await self.starter.close_guest()

    async def _release(self) -> None:
        self._serial.end(Result.lost(self._gone))
        guest, spec = self.starter.guest, self.starter.spec
        if guest and not spec.all(Drive) and not spec.qemu.custom_args:
            guest.qemu.kill()  # it has no file to finish, and is gone 20 ms sooner
        await self.starter.close()
