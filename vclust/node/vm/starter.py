"""The ways to give a VM a QEMU: a clone, a cold boot, a checkpoint, and the same disks again."""

import asyncio
import os

from msgspec.structs import replace

from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...network.forwarder import Forwarder
from ...protocol.envelope import Notice
from ...system.files import digest, path_for_children
from ...vm.boot.disk import DiskBoot
from ...vm.boot.initramfs import InitramfsBoot
from ...vm.boot.method import Refusal
from ...vm.console import Console
from ...vm.devices import Share
from ...vm.display import display_refusal
from ...vm.layout import laid_out
from ...vm.qemu.binary import Qemu
from ...vm.spec import SavedVm, VmSpec
from ...vm.warm import WarmImage
from ..rank import Node
from .cpu_binding import CpuBinding
from .guest import Guest, Identity, NoDriver, Stalled
from .resources import VmResources
from .storage import VmStorage
from .warm_images import WarmImages

_COLD_BOOT_SECONDS = 10


class Starter:
    """Holds a rank's storage, and the last guest that it has started on it."""

    storage: VmStorage  # once it has started
    binding: CpuBinding  # the same

    def __init__(
        self,
        node: Node,
        rank: int,
        qemu: Qemu,
        spec: VmSpec,
        warm_images: WarmImages,
        network: Forwarder,
    ) -> None:
        self._node, self._rank, self._slot = node, rank, node.placement.slots[rank]
        self._warm_images, self._network = warm_images, network
        self._has_storage = False
        self._blank: WarmImage | None = None  # it was cloned from it, and can be again
        self.qemu = qemu
        self.spec = spec  # as its template has it, with the variables that differ between ranks
        self.console = Console(node.job_dir / f"logs/{vm_name(rank)}.log")
        self.identity = Identity()
        self.guest: Guest | None = None

    def deadline(self) -> float:
        """That of a boot that begins now."""
        return asyncio.get_running_loop().time() + self.spec.boot_timeout

    async def start(self) -> bool:
        """Boot it, with the first kind of share that works. Return whether it has an agent.

        Raise Stalled if it has panicked, and is to stay so.
        """
        size, boot, cpus = self.spec.size, self.spec.boot, self._slot.cpus
        if cpus <= size.emulator_cores:
            raise UsageError(f"`emulator-cores` leaves none of its {cpus} CPUs.")
        size = replace(size, cpus=cpus - size.emulator_cores, memory=self._slot.memory)
        spec = replace(self.spec, size=size)
        self.binding = CpuBinding(size, self._slot.cores, self._node.has_own_cores)
        spec = self.binding.shaped(spec, self.qemu)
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
                await self.close()
                lacks.touch()
        raise Refusal(
            f"{'its kernel has no 9p for mounts' if choices else 'its mounts need virtiofs'}, and "
            f"{obstacle}.",
            "Use an image with a generic kernel (Debian's `generic`, not `genericcloud`), or copy "
            "files with `vclust cp`."
            if choices
            else "`vclust cp` copies files without it.",
        )

    async def power_on(self) -> Guest:
        """Start a QEMU on the disks that it has. It is ready if its session `has_greeted`."""
        async with self._node.starting:
            blank = self._blank
            guest = await (self._new_clone(blank) if blank else self.new_guest())
            async with guest.booting(self.deadline(), self.spec.boot_timeout):
                if blank:
                    await _run_clone(guest, blank)
                    await guest.watch(guest.greet())
                    await guest.configure(is_clone=True)
                else:
                    await guest.qemu.boot()
            return guest

    async def open_saved(self, saved: SavedVm) -> None:
        """Open the storage of a checkpoint's VM.

        No network is added: it has the cards that it was saved with.
        """
        self.identity = Identity(saved.machine_id, saved.clock_offset)
        self.binding = CpuBinding(self.spec.size, self._slot.cores, self._node.has_own_cores)
        spec = self.binding.placed(self.spec, self.qemu)
        await self._open_storage(laid_out(spec, self.qemu, 0, False), saved)

    async def new_guest(self, memory: int | None = None, is_incoming: bool = False) -> Guest:
        """Start a paused QEMU on its storage, in the place of any that runs."""
        await self.close_guest()
        node, resources = self._node, VmResources(self._node, self.storage, self._network)
        with resources.closed_on_failure():
            await resources.attach(memory, is_incoming)
            name, cores = f"vclust-{node.job.id}-{vm_name(self._rank)}", self._slot.cores
            nodes = self.binding.preferred_nodes(self.spec)
            self.guest = Guest(
                node, self.qemu, resources, name, self.identity, self.console, cores, nodes
            )
        text = f"{vm_name(self._rank)} gets I/O errors, as its host has no space left for its disks"
        self.guest.qemu.on_no_space = lambda: node.tell(Notice(text))
        return self.guest

    async def close_guest(self) -> None:
        if self.guest:
            await self.guest.close()

    async def close(self) -> None:
        await self.close_guest()
        if self._has_storage:
            self.storage.close()

    async def _open_storage(self, spec: VmSpec, origin: WarmImage | SavedVm | None = None) -> None:
        await self.close()
        self.spec, self._blank = spec, None
        self.storage, self._has_storage = VmStorage(self._node, spec, self._rank), True
        await self.storage.open(origin)

    async def _start_as(self, spec: VmSpec) -> bool:
        """Clone it if that works, and else boot it cold."""
        loop, deadline, seconds = asyncio.get_running_loop(), self.deadline(), spec.boot_timeout
        spec = laid_out(spec, self.qemu, self._node.least_cards)
        if spec.display == "vnc" and (refusal := display_refusal(self.qemu, spec)):
            raise refusal
        held = (Stalled,) if spec.debugging.on_panic == "pause" else ()
        if spec.warm and not spec.can_be_cloned:
            self._warm_images.explain_cold_boot(spec)
        await self._warm_image(spec)
        left = deadline - loop.time()
        async with self._node.starting:  # waiting for a turn does not count
            deadline = loop.time() + left
            warm_image = await self._warm_image(spec)
            if warm_image and await self._clone(spec, warm_image, deadline):
                return True
            await self._open_storage(spec)
            guest = await self.new_guest()
            async with guest.booting(deadline, seconds, held):
                await guest.qemu.boot()
                has_agent = await guest.spec.boot.first_answer(guest, deadline)
        # Without the turn, since the user's data may wait for other VMs.
        async with guest.booting(deadline, seconds, held):
            if has_agent:
                await guest.spec.boot.finish(guest, deadline)
        return has_agent

    async def _warm_image(self, spec: VmSpec) -> WarmImage | None:
        try:
            return await self._warm_images.get(self.qemu, spec, self.console, self._slot)
        except VclustError:
            if spec.debugging.on_panic == "pause":  # it is to panic again, in a VM that stays
                return None
            raise

    async def _new_clone(self, image: WarmImage) -> Guest:
        return await self.new_guest(image.memory if self.spec.has_one_memory else None, True)

    async def _clone(self, spec: VmSpec, warm_image: WarmImage, deadline: float) -> bool:
        await self._open_storage(spec, warm_image)
        guest = await self._new_clone(warm_image)
        # A clone that hangs leaves time for a cold boot, if that could be enough for one.
        spare = (deadline - asyncio.get_running_loop().time()) / 2
        if spare < _COLD_BOOT_SECONDS or spec in self._warm_images.proven:
            spare = 0
        try:
            async with guest.booting(deadline - spare, spec.boot_timeout - spare):
                await _run_clone(guest, warm_image)
                await guest.watch(guest.greet())
                self._warm_images.proven.add(spec)
                await guest.configure(is_clone=True)
        except VclustError as error:
            if isinstance(error, Refusal) or asyncio.get_running_loop().time() >= deadline:
                raise
            self._warm_images.reject(spec, error)
            return False
        if isinstance(spec.boot, InitramfsBoot):  # whose warm image has not touched any disk
            self._blank = warm_image
        return True


async def _run_clone(guest: Guest, image: WarmImage) -> None:
    if guest.spec.has_one_memory:
        await guest.qemu.resume(image.state)
    else:
        await guest.qemu.load_file(path_for_children(image.memory))
        await guest.qemu.execute("cont")
