"""A rank that is a VM."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from ...guest.command import CONSOLE, Command, Result
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.states import VmState
from ...network.forwarder import Forwarder
from ...protocol.envelope import Notice, Working
from ...protocol.events import Loaded, VmCrashed, tell
from ...system.files import digest
from ...vm.boot.cloud_init import CloudInitBoot
from ...vm.boot.disk import DiskBoot
from ...vm.boot.method import Refusal, Reset
from ...vm.console import Console
from ...vm.devices import Drive, Share
from ...vm.layout import laid_out
from ...vm.panics import Stall
from ...vm.qemu.binary import Qemu
from ...vm.spec import SavedVm, VmSpec
from ...vm.warm import WarmImage
from ..commands.channel import Channel
from ..commands.joinable import SerialConsole
from ..commands.session import Session
from ..rank import Node, Rank, is_vclusts
from .cpu_binding import bind_threads
from .guest import Guest, NoDriver, PoweredOff, Replaced, Stalled
from .resources import VmResources
from .warm_images import WarmImages

_COLD_BOOT_SECONDS = 10
_NO_AGENT = "has no agent, as cloud-init has not run in it; use `vclust console`"


class VmRank(Rank):
    """Starts a VM, and follows it through reboots, crashes and its end."""

    def __init__(
        self,
        node: Node,
        rank: int,
        qemu: Qemu,
        spec: VmSpec,
        warm_images: WarmImages,
        network: Forwarder,
    ) -> None:
        super().__init__(node, rank)
        self._name = vm_name(rank)
        self.qemu = qemu
        self.spec = spec  # as its template has it, with the variables that differ between ranks
        self._warm_images = warm_images
        self._network = network
        self._saved = node.plan.saved[rank] if node.plan.saved else None
        self._console = Console(node.job_dir / f"logs/{self._name}.log")
        self._serial = SerialConsole(self._console, self._type)
        self._seconds = spec.boot_timeout
        self._guest: Guest | None = None
        self._replacing = asyncio.Lock()
        self._machine_id = self._saved.machine_id if self._saved else os.urandom(16).hex()
        self._is_being_saved = False
        self._last_stall: Stall | None = None
        self._is_settled = True  # it holds no data that its drives lack
        self.drive_fault = ""  # once it has stopped: why they may lack some

    def adapt(self, command: Command) -> Command:
        command = super().adapt(command)
        if is_vclusts(command):  # it runs as root, in root's home, in any guest
            return command._replace(caller_env=None, caller_cwd=None)
        return self.spec.boot.adapt(command)

    def open(self, channel: Channel) -> None:
        if channel.command.argv[0] == CONSOLE and not self._gone:
            self._serial.admit(channel)
        else:
            super().open(channel)

    def _type(self, data: bytes) -> None:
        if self._guest:
            self._guest.qemu.type(data)

    def present(self) -> tuple[Guest, Session | None]:
        """Its guest, and any session, once it has started."""
        assert self._guest
        return self._guest, self._session

    def running(self, is_up: bool = True) -> tuple[Guest, Session | None]:
        """Its guest, and any session. Raise if it is off, or if it boots and must be up."""
        is_idle = self._unable or self.trouble
        is_booting = not is_idle and (not self._session or self._session.leaving)
        if self._gone or not self._guest or (is_up and is_booting):
            raise VclustError(f"{self._name} {self._gone or 'is booting'}.")
        if self._is_being_saved:
            raise VclustError(f"{self._name} is being saved.", "Try again when that is done.")
        return self._guest, self._session

    @contextmanager
    def being_saved(self) -> Iterator[None]:
        """Reserve the VM for one client, who saves it as an image or in a checkpoint."""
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
        """Note that the VM is paused, and is never to run again."""
        self._gone, self._is_settled = "was saved as a checkpoint", True
        self._lose_commands(self._gone)

    async def replace_qemu(self) -> None:
        """End the VM's QEMU, and boot another with a new overlay on its disk.

        The rank keeps its console, its port on the switch and its identity. Its commands are lost.
        """
        self.running()
        if not self._is_settled:
            raise UsageError(f"{self._name} has a persistent drive, which could lose data.")
        await self._start_qemu(self.spec)

    async def _start_qemu(self, spec: VmSpec, origin: WarmImage | SavedVm | None = None) -> Guest:
        """Start a paused QEMU, in the place of any that runs."""
        async with self._replacing:
            self._lose_session("was restarted")
            await self._close_guest()
            self.spec = laid_out(spec, self.qemu, self._node.least_cards)
            node = self._node
            resources = VmResources(node, self.spec, self._rank, self._network)
            try:
                await resources.attach(origin)
                name, cores = f"vclust-{node.job.id}-{self._name}", self._slot.cores
                self._guest = Guest(
                    node, self.qemu, resources, name, self._machine_id, self._console, cores
                )
            except BaseException:
                resources.close()
                raise
            return self._guest

    async def _run(self) -> None:
        if service := self._node.service_of(self._rank):
            from ..stack.service import StackServiceRun

            self.own_service = StackServiceRun(self._node, self._rank, self, service, self.spec)
            await self.own_service.prepare()
        has_agent = await (self._restore(self._saved) if self._saved else self._start())
        guest = self._guest
        assert guest
        await bind_threads(guest, self._slot.cores)
        self._is_settled = not self.spec.all(Drive)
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
            except Replaced:
                guest = await self._run_replacement()
                step = self._come_back(guest, None)

    async def _run_replacement(self) -> Guest:
        async with self._replacing:
            if not (guest := self._guest) or guest.is_closed:
                raise VclustError("its new QEMU did not start.")
            await guest.qemu.boot()
            await bind_threads(guest, self._slot.cores)
            return guest

    async def _serve(self, guest: Guest, has_agent: bool) -> None:
        if not has_agent:
            await self._do_without_agent(guest)
        if not guest.session.has_mounts.is_set():  # it went down in a checkpoint, or only seemed to
            guest.session.resume()
        self._ready(guest.session)
        await guest.watch(asyncio.Event().wait())

    async def _come_back(self, guest: Guest, panic: Stall | None) -> None:
        if panic:
            self._stall(panic)
            self._node.tell(VmCrashed(self._rank, panic.reason, panic.oops))
        self._lose_session("rebooted")
        self.trouble, self._is_settled = "", not self.spec.all(Drive)
        self._report(VmState.BOOTING, "is rebooting")
        await self._serve(guest, await self._reboot(guest))

    async def _stay_down(self, guest: Guest, stall: Stall) -> None:
        """Wait until it is reset, as after a crash dump, or its agent answers after all."""
        self._stall(stall)
        self._lose_commands(stall.reason)
        self._report(stall.state, stall.reason, stall.oops)
        await guest.watch(guest.greet())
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

            on_wait = partial(tell, Working("shutting down the VMs that have drives"))
            grace, stall = self._node.plan.grace, self._last_stall if self.trouble else None
            self.drive_fault = await power_off(self._guest, self._session, stall, grace, on_wait)

    async def _do_without_agent(self, guest: Guest) -> None:
        """Run with no agent, until one answers after all."""
        if isinstance(self.spec.boot, CloudInitBoot) and not self._unable:
            self._node.tell(Notice(f"{self._name} {_NO_AGENT}"))
        self._ready_without_agent(_NO_AGENT)
        await guest.watch(guest.greet())
        await self._finish_again(guest, self._deadline())

    async def _start(self) -> bool:
        """Boot it, with the first kind of share that works. Return whether it has an agent."""
        size, boot, cpus = self.spec.size, self.spec.boot, self._slot.cpus
        if cpus <= size.emulator_cores:
            raise UsageError(f"`emulator-cores` leaves none of its {cpus} CPUs.")
        size = replace(size, cpus=cpus - size.emulator_cores, memory=self._slot.memory)
        spec = replace(self.spec, size=size)
        if not spec.all(Share):
            return await self._start_as(spec)
        from ...vm.virtiofsd import share_choices

        choices, obstacle = share_choices(self._node.settings, self.qemu, spec)
        # Which of the two a kernel has shows only when it runs, so this host remembers.
        is_disk = isinstance(boot, DiskBoot)
        key = digest(os.path.basename(boot.files[-1]) if is_disk else boot.files[:2], boot.kernel)
        for choice in choices:
            lacks = self._node.settings.local("probes") / f"no-{choice.all(Share)[0].kind}-{key}"
            is_last = choice is choices[-1] and not obstacle
            try:
                if is_last or not lacks.exists():
                    return await self._start_as(choice)
            except NoDriver:
                if is_last:
                    raise
                await self._close_guest()
                lacks.touch()
        raise Refusal(
            f"{'its kernel has no 9p for mounts' if choices else 'its mounts need virtiofs'}, and "
            f"{obstacle}.",
            "Use an image with a generic kernel (Debian's `generic`, not `genericcloud`), or copy "
            "files with `vclust cp`."
            if choices
            else "`vclust cp` copies files without it.",
        )

    async def _start_as(self, spec: VmSpec) -> bool:
        """Clone it if that works, and else boot it cold."""
        loop, deadline = asyncio.get_running_loop(), self._deadline()
        spec = laid_out(spec, self.qemu, self._node.least_cards)
        if spec.warm and not spec.can_be_cloned:
            self._warm_images.explain_cold_boot(spec)
        await self._warm_images.get(self.qemu, spec, self._console, self._slot)
        left = deadline - loop.time()
        async with self._node.starting:  # waiting for a turn does not count
            deadline = loop.time() + left
            warm_image = await self._warm_images.get(self.qemu, spec, self._console, self._slot)
            if warm_image and await self._clone(spec, warm_image, deadline):
                return True
            guest = await self._start_qemu(spec)
            async with guest.booting(deadline, self._seconds):
                await guest.qemu.boot()
                has_agent = await guest.spec.boot.first_answer(guest, deadline)
        # Without the turn, since the user's data may wait for other VMs.
        async with guest.booting(deadline, self._seconds):
            if has_agent:
                await guest.spec.boot.finish(guest, deadline)
        return has_agent

    async def _clone(self, spec: VmSpec, warm_image: WarmImage, deadline: float) -> bool:
        guest = await self._start_qemu(spec, warm_image)
        # A clone that hangs leaves time for a cold boot, if that could be enough for one.
        spare = (deadline - asyncio.get_running_loop().time()) / 2
        if spare < _COLD_BOOT_SECONDS or spec in self._warm_images.proven:
            spare = 0
        try:
            async with guest.booting(deadline - spare, self._seconds - spare):
                await guest.qemu.resume(warm_image.state)
                await guest.watch(guest.greet())
                self._warm_images.proven.add(spec)
                await guest.configure(is_clone=True)
        except VclustError as error:
            if isinstance(error, Refusal) or asyncio.get_running_loop().time() >= deadline:
                raise
            self._warm_images.reject(spec, error)
            return False
        return True

    async def _restore(self, saved: SavedVm) -> bool:
        if saved.accelerator != (accelerator := self.qemu.accelerator):
            raise UsageError(
                f"it was saved under {saved.accelerator}, and this host has {accelerator}."
            )
        from ..commands import restored
        from .saving.restore import load

        node = self._node
        async with node.starting:
            # No network is added: it has the cards that it was saved with.
            start = partial(self._start_qemu, laid_out(self.spec, self.qemu, 0, False), saved)
            guest = await load(node, self._rank, saved, start)
        # None runs before all can: it would wait in vain for a peer, or work for a failed restore.
        node.tell(Loaded(self._rank))
        await guest.watch(node.all_loaded.wait())
        async with node.starting:
            await guest.qemu.execute("cont")
            async with guest.booting(self._deadline(), self._seconds):
                if saved.has_agent:
                    guest.session.expect(node.plan.work_of(self._rank).channels)
                    await guest.watch(guest.greet())
                    await guest.configure(is_restored=True)
        restored.take_up(node, self._rank, self)
        return saved.has_agent

    async def _reboot(self, guest: Guest) -> bool:
        """Return whether it comes back with an agent. It may power off or halt instead."""
        deadline, guest.awaited = self._deadline(), "its agent did not answer"
        async with guest.booting(deadline, self._seconds):
            try:
                if has_agent := await guest.spec.boot.find_agent(guest, deadline):
                    await self._finish_again(guest, deadline)
                return has_agent
            except (PoweredOff, Stalled) as error:
                ending = error
        raise ending

    async def _finish_again(self, guest: Guest, deadline: float) -> None:
        """Set it up after a reboot. The job is under way, so a refusal is only a notice."""
        try:
            await guest.spec.boot.finish(guest, deadline)
        except Refusal as refusal:
            self._node.tell(Notice(f"{self._name}: {refusal}"))

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._seconds

    async def _close_guest(self) -> None:
        if self._guest:
            await self._guest.close()

    async def _release(self) -> None:
        self._serial.end(Result.lost(self._gone))
        await self._close_guest()
