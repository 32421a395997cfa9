"""A rank that is a VM."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...guest.command import CONSOLE, Command, Result
from ...guest.setup.mounts import NO_9P
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.states import VmState
from ...network.switch import Port, Switch
from ...protocol.envelope import Notice, Working
from ...protocol.events import DrivesBusy, VmCrashed, tell
from ...system.files import digest
from ...vm.console import Console
from ...vm.host_tools import HostTools
from ...vm.qemu import cpu_features
from ...vm.qemu.command_line import Hardware
from ...vm.spec import SavedVm
from ...vm.warm import WarmImage
from ..commands.channel import Channel
from ..commands.console_tap import ConsoleTap
from ..commands.session import Session
from ..rank import Node, Rank
from . import boot
from .cpu_binding import bind_threads
from .guest import Guest, PoweredOff, Refusal, Reset, Stalled
from .panics import Stall
from .resources import VmResources
from .warm_images import WarmImages

_COLD_BOOT_SECONDS = 10
_NO_AGENT = "has no agent, as cloud-init has not run in it; use `vclust console`"


class VmRank(Rank):
    def __init__(
        self, node: Node, rank: int, kit: HostTools, snapshots: WarmImages, switch: Switch
    ) -> None:
        super().__init__(node, rank)
        self._name = vm_name(rank)
        self._kit = kit
        self._snapshots = snapshots
        self._switch = switch
        self._saved = node.plan.saved[rank] if node.plan.saved else None
        self._console = Console(node.job_dir / f"logs/{self._name}.log")
        self._taps: list[ConsoleTap] = []
        self._seconds = kit.design.boot_timeout
        self._guest: Guest | None = None
        self._port: Port | None = None
        self.machine_id = self._saved.machine_id if self._saved else os.urandom(16).hex()
        self._is_being_saved = False
        self._last_stall: Stall | None = None
        self._is_settled = True  # it holds no data that its drives lack
        self.drive_fault = ""  # once it has stopped: why they may lack some

    def adapt(self, command: Command) -> Command:
        return super().adapt(command)._replace(caller_env=None, caller_cwd=None)

    def open(self, channel: Channel) -> None:
        if channel.command.argv[0] == CONSOLE and not self._gone:
            self._taps = [tap for tap in self._taps if not tap.channel.finished]
            self._taps.append(ConsoleTap(channel, self._console, self._type))
        else:
            super().open(channel)

    def _type(self, data: bytes) -> None:
        if self._guest:
            self._guest.qemu.type(data)

    def running(self, is_up: bool = True) -> tuple[Guest, Session | None]:
        """With its session, if it has an agent. Raise if it is off, or with `is_up` booting."""
        is_idle = self._unable or self.trouble
        is_booting = not is_idle and (not self._session or self._session.leaving)
        if self._gone or not self._guest or (is_up and is_booting):
            raise VclustError(f"{self._name} {self._gone or 'is booting'}.")
        if self._is_being_saved:
            raise VclustError(f"{self._name} is being saved.", "Try again when that is done.")
        return self._guest, self._session

    @contextmanager
    def being_saved(self) -> Iterator[None]:
        """As an image or in a checkpoint, by one client at a time."""
        self.running()
        self._is_being_saved = True
        try:
            yield
        finally:
            self._is_being_saved = False

    async def reset(self) -> None:
        guest, _ = self.running(is_up=False)
        self._lose_session("was reset")
        await guest.reset()

    def retire(self) -> None:
        """It is paused, and is never to run again."""
        self._gone, self._is_settled = "was saved as a checkpoint", True
        self._lose_commands(self._gone)

    async def _run(self) -> None:
        has_agent = await (self._restore(self._saved) if self._saved else self._start())
        guest = self._guest
        assert guest
        await bind_threads(guest, self._slot.cores)
        self._is_settled = not guest.design.drives
        step = self._serve(guest, has_agent)
        while True:
            try:
                await step
            except PoweredOff:
                self._is_settled = True
                return
            except Reset as reset:
                step = self._come_back(guest, reset.stall)
            except Stalled as stalled:
                step = self._stay_down(guest, stalled.stall)

    async def _serve(self, guest: Guest, has_agent: bool) -> None:
        if not has_agent:
            await self._do_without_agent(guest)
        self._ready(guest.session)
        await guest.watch(asyncio.Event().wait())

    async def _come_back(self, guest: Guest, panic: Stall | None) -> None:
        if panic:
            self._stall(panic)
            self._node.tell(VmCrashed(self._rank, panic.reason, panic.oops))
        self._lose_session("rebooted")
        self.trouble, self._is_settled = "", not guest.design.drives
        self._report(VmState.BOOTING, "is rebooting")
        await self._serve(guest, await self._reboot(guest))

    async def _stay_down(self, guest: Guest, stall: Stall) -> None:
        """Until it is reset, as after a crash dump, or its agent answers after all."""
        self._stall(stall)
        self._lose_commands(stall.reason)
        self._report(stall.state, stall.reason, stall.oops)
        await guest.watch(guest.session.greet())
        await self._serve(guest, has_agent=True)

    def _stall(self, stall: Stall) -> None:
        self.trouble, self.has_panicked = stall.reason, stall.state is VmState.PANICKED
        self._last_stall = stall
        self._lose_session(stall.reason, stall.oops)

    async def _wind_down(self) -> None:
        if self._is_settled or not self._guest:
            await super()._wind_down()
        elif self._guest.is_closed or (self.trouble and self._session):  # failed, or frozen
            self.drive_fault = f"it {self.trouble or self._gone}"
        else:
            from .shutdown import power_off

            on_wait = partial(tell, DrivesBusy())
            grace, stall = self._node.plan.grace, self._last_stall if self.trouble else None
            self.drive_fault = await power_off(self._guest, self._session, stall, grace, on_wait)

    async def _do_without_agent(self, guest: Guest) -> None:
        """Until one answers after all."""
        if guest.design.cloud_init and not self._unable:
            self._node.tell(Notice(f"{self._name} {_NO_AGENT}"))
        self._ready_without_agent(_NO_AGENT)
        await guest.watch(guest.session.greet())
        await self._finish_again(guest, self._deadline())

    def _hardware(self) -> Hardware:
        design, slot, cards = self._kit.design, self._slot, len(self._node.networks) or 1
        if slot.cpus <= design.emulator_cores:
            raise UsageError(f"`emulator-cores` leaves none of its {slot.cpus} CPUs.")
        cpus = slot.cpus - design.emulator_cores
        return Hardware(self._kit.qemu, design, cpus, slot.memory, cards, self._kit.nat)

    async def _start(self) -> bool:
        hardware = self._hardware()
        if hardware.design.share_kind or not hardware.design.mounts:
            return await self._start_as(hardware)
        # Which of the two a kernel has shows only when it runs, so this host remembers.
        key = digest(os.path.basename(hardware.design.layers[-1]), hardware.design.kernel)
        lacks_9p = self._node.settings.local("probes") / f"no-9p-{key}"
        try:
            if not lacks_9p.exists():
                return await self._start_as(hardware)
        except Refusal as refusal:
            if NO_9P not in str(refusal):
                raise
            await self._release()
            lacks_9p.touch()
        from .virtiofs import find_virtiofsd

        try:
            find_virtiofsd()
        except UsageError as error:
            raise Refusal(
                f"its kernel has no 9p for mounts, and {error}.",
                "Use an image with a generic kernel (Debian's `generic`, not `genericcloud`), or "
                "copy files with `vclust cp`.",
            ) from None
        if hardware.design.warm:
            text = f"{hardware.design.name} boots cold, as its kernel needs virtiofs for mounts"
            self._node.tell(Notice(text))
        design = hardware.design._replace(share_kind="virtiofs")
        return await self._start_as(hardware._replace(design=design))

    async def _start_as(self, hardware: Hardware) -> bool:
        loop, deadline = asyncio.get_running_loop(), self._deadline()
        await self._snapshots.get(self._kit, hardware, self._console)
        left = deadline - loop.time()
        async with self._node.starting:  # waiting for a turn does not count
            deadline = loop.time() + left
            snapshot = await self._snapshots.get(self._kit, hardware, self._console)
            if snapshot and await self._clone(hardware, snapshot, deadline):
                return True
            guest = await self._create(hardware)
            async with guest.booting(deadline, self._seconds):
                await guest.qemu.boot()
                has_agent = await boot.first_answer(guest, deadline)
        # Without the turn, since the user's data may wait for other VMs.
        async with guest.booting(deadline, self._seconds):
            if has_agent:
                await boot.finish(self._node, guest, self._rank, self.machine_id, deadline)
        return has_agent

    async def _clone(self, hardware: Hardware, snapshot: WarmImage, deadline: float) -> bool:
        guest = await self._create(hardware, snapshot)
        # A clone that hangs leaves time for a cold boot, if that could be enough for one.
        spare = (deadline - asyncio.get_running_loop().time()) / 2
        if spare < _COLD_BOOT_SECONDS or hardware in self._snapshots.proven:
            spare = 0
        try:
            async with guest.booting(deadline - spare, self._seconds - spare):
                await guest.qemu.resume(snapshot.state)
                await guest.watch(guest.session.greet())
                self._snapshots.proven.add(hardware)
                await boot.configure(self._node, guest, self._rank, self.machine_id, is_clone=True)
        except VclustError as error:
            if isinstance(error, Refusal) or asyncio.get_running_loop().time() >= deadline:
                raise
            self._snapshots.reject(hardware, error)
            await self._release()
            return False
        return True

    async def _restore(self, saved: SavedVm) -> bool:
        kit = self._kit
        if saved.accelerator != kit.qemu.accelerator:
            raise UsageError(
                f"it was saved under {saved.accelerator}, and this host has {kit.qemu.accelerator}."
            )
        # QEMU's user network has a state of its own, which nothing else can take.
        nat = "closed" if kit.nat == "passt" and saved.nat != "passt" else kit.nat
        if nat != kit.nat:
            text = (
                f"{kit.design.name} has no way out of its cluster: it was saved without passt. "
                "With `nat: user` in its template, it gets QEMU's user network"
            )
            self._node.tell(Notice(text))
        hardware = Hardware(kit.qemu, kit.design, saved.cpus, saved.memory, saved.card_count, nat)
        async with self._node.starting:
            guest = await self._create(hardware, saved=saved)
            await cpu_features.check(guest.qemu, saved.cpu_features, kit.design)
            progress = partial(self._node.tell, Working("restoring the checkpoint"))
            await guest.qemu.restore(saved.memory_file, progress)
            async with guest.booting(self._deadline(), self._seconds):
                if saved.has_agent:
                    await guest.watch(guest.session.greet())
                    await boot.configure(
                        self._node, guest, self._rank, self.machine_id, is_restored=True
                    )
        return saved.has_agent

    async def _reboot(self, guest: Guest) -> bool:
        """Whether it has an agent. An agent also leaves when its guest powers off or halts."""
        deadline, guest.awaited = self._deadline(), "its agent did not answer"
        async with guest.booting(deadline, self._seconds):
            try:
                if has_agent := await boot.find_agent(guest, deadline):
                    await self._finish_again(guest, deadline)
                return has_agent
            except (PoweredOff, Stalled) as error:
                ending = error
        raise ending

    async def _finish_again(self, guest: Guest, deadline: float) -> None:
        """The job is under way, so a complaint does not cost it the VM."""
        try:
            await boot.finish(self._node, guest, self._rank, self.machine_id, deadline)
        except Refusal as refusal:
            self._node.tell(Notice(f"{self._name}: {refusal}"))

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._seconds

    async def _create(
        self, hardware: Hardware, snapshot: WarmImage | None = None, saved: SavedVm | None = None
    ) -> Guest:
        node, assembly = self._node, VmResources(self._node, self._kit, hardware, self._rank)
        try:
            await assembly.attach(snapshot, saved)
            name, is_incoming = f"vclust-{node.job.id}-{self._name}", bool(snapshot or saved)
            self._guest = Guest(node, assembly, name, self._console, self._slot.cores, is_incoming)
        except BaseException:
            assembly.close()
            raise
        if not assembly.ends.taps:
            self._port = self._switch.plug(self._guest.take_network())
        return self._guest

    async def _release(self) -> None:
        if self._gone:  # else another QEMU takes this one's place
            for tap in self._taps:
                tap.end(Result.lost(self._gone))
        if self._port:
            self._port.unplug()
        if self._guest:
            await self._guest.close()
