"""A QEMU process together with the agent inside it."""

import asyncio
import os
import resource
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ...guest import faults
from ...guest.setup.machine import Machine
from ...guest.setup.network import BLANK
from ...guest.setup.root import Root
from ...guest.wire import ProtocolError
from ...model.console import CONSOLE_FOLLOWS
from ...model.errors import Cause, VclustError
from ...model.states import VmState
from ...network.nat import resolver
from ...system import spawn
from ...vm.boot.container import ContainerBoot
from ...vm.boot.hostfs import HostfsBoot
from ...vm.boot.initramfs import InitramfsBoot
from ...vm.boot.method import Refusal, Reset
from ...vm.console import Console
from ...vm.devices import BlankDisk, NatCard
from ...vm.panics import PanicReader, Stall
from ...vm.qemu.binary import Qemu
from ...vm.qemu.process import QemuFailed, QemuProcess, VmEvent
from ..commands.session import Session
from ..rank import Node
from .resources import VmResources

T = TypeVar("T")
_TICK_SECONDS = 0.5
_DOUBT_SECONDS = 5  # for the rest of an oops, and for a guest that has only quoted one
_QEMU_FIRST_SECONDS = 1  # a virtiofsd ends with its QEMU, and may be reaped before it


class Stalled(VclustError):
    own_cause = Cause.GUEST

    def __init__(self, stall: Stall) -> None:
        super().__init__(f"it {stall.reason}.")
        self.stall = stall


class PoweredOff(VclustError):
    own_cause = Cause.GUEST


class NoDriver(Refusal):
    """The guest's kernel cannot mount shares of this kind."""


@dataclass
class Identity:
    """What each boot of a VM is told, besides its name and addresses."""

    machine_id: str = field(default_factory=lambda: os.urandom(16).hex())
    clock_offset: float = 0  # seconds ahead of its host

    @property
    def time(self) -> float:
        return time.time() + self.clock_offset


class Guest:
    """One run of a VM: it starts a QEMU on those resources, and closes them at its end."""

    def __init__(
        self,
        node: Node,
        program: Qemu,
        resources: VmResources,
        name: str,
        identity: Identity,
        console: Console,
        cpus: Sequence[int] = (),
        nodes: Collection[int] = (),
    ) -> None:
        self._node = node
        self.identity = identity
        self.resources = resources
        self.spec = resources.spec
        self.console = console
        self.awaited = "its agent did not answer"  # for the message, if its boot takes too long
        self._events: deque[VmEvent | VclustError] = deque()
        self._woken = asyncio.Event()
        self.is_closed = False
        self._panic_reader = PanicReader()
        self._doubt: asyncio.Task[None] | None = None
        argv = resources.command_line(program, name)
        with resources.guard() as confine:
            self.qemu = QemuProcess(
                node.children, argv, console, self._on_event, resources.fds, cpus, confine, nodes
            )
        self.session = Session(resources.agent.detach(), node.plan.grace, self._on_agent_fault)
        self.session.is_stopped = lambda: self.qemu.is_stopped
        self.session.is_tiny = type(self.spec.boot) is InitramfsBoot
        self.session.clock = lambda: identity.time
        console.listeners.add(self._hear)
        for mount, exited in resources.virtiofsds:
            exited.add_done_callback(partial(self._on_virtiofsd_exit, mount.guest or "/"))
        resources.hand_over()

    async def greet(self) -> None:
        """Wait for its agent's first answer."""
        await self.session.greet()

    async def configure(
        self,
        *,
        withheld: Sequence[str] = (),
        is_clone: bool = False,
        is_restored: bool = False,
        ends_commands: bool = False,
    ) -> None:
        """Give it its identity, network and mounts, but for the shares with a `withheld` tag."""
        node, spec, rank = self._node, self.spec, self.resources.rank
        is_blank, ssh = rank == BLANK, None
        if spec.boot.has_init:
            ssh = {} if is_blank else node.ssh_keys.for_guest(rank)
        # A parent before what is mounted inside it.
        mounts = sorted(spec.mounts, key=lambda mount: mount.guest)
        needs_nat = isinstance(spec.boot, ContainerBoot | HostfsBoot)  # it has no DHCP client
        machine = Machine(
            rank=rank,
            vm_count=0 if is_blank else node.job.vm_count,
            time=self.identity.time,
            seed=os.urandom(64).hex(),
            is_clone=is_clone,
            machine_id=self.identity.machine_id,
            user=(node.job.user, os.getuid(), os.getgid()),
            mounts=[(it.tag, it.guest, it.read_only) for it in mounts if it.tag not in withheld],
            mtus=[mtu for _, mtu in self.resources.links],
            share_kind="virtiofs" if spec.uses_virtiofs else "9p",
            ssh=ssh,
            is_restored=is_restored,
            account=list(spec.user_data.account),
            own_names=[
                *(spec.user_data.host_names if is_blank else node.roster.members[rank].names)
            ],
            hosts="" if is_blank else node.hosts_files.text(rank, node.service_of(rank)),
            addresses=[(link.address, link.prefix) for link, _ in self.resources.links],
            root=root._asdict() if (root := self._root()) else None,
            disks=[(it.name, it.disk.path) for it in spec.all(BlankDisk)],
            has_late_devices=any(device.is_late for device in spec.devices),
            resolver=resolver() if needs_nat and spec.all(NatCard)[0].is_open else "",
            max_inodes=_max_inodes() if spec.uses_virtiofs else 0,
            ends_commands=ends_commands,
        )
        refusal, code = await self.watch(self.session.configure(machine))
        if refusal:
            raise NoDriver(refusal) if code == faults.NO_DRIVER else Refusal(refusal)

    def _root(self) -> Root | None:
        match boot := self.spec.boot:
            case ContainerBoot(config=config, is_entered=True):
                return Root(config.workdir, config.env_scripts)
            case HostfsBoot():
                return Root(home=boot.home, read_only=(*self.resources.storage.data_directories,))
        return None

    async def ask_agent(self, command: str) -> str:
        """Run one of the agent's own commands. Return what went wrong, or raise as `watch` does."""
        try:
            error_text = await self.watch(self.session.internal_command(command).error_text())
            if self.session.leaving:
                await self.watch(asyncio.Event().wait())
        except Reset:
            self.session.lose_commands("rebooted")
            raise
        return error_text

    async def reset(self) -> None:
        await self.qemu.execute("system_reset")
        self.qemu.stopped_by = ""
        if self.qemu.is_stopped:
            await self.qemu.execute("cont")
        self._on_event(VmEvent.RESET)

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
                raise VclustError(
                    f"its agent broke the protocol: {fault}.", cause=Cause.GUEST
                ) from None
        event = self._events.popleft()
        if not self._events:
            self._woken.clear()
        if event in (VmEvent.RESET, VmEvent.HANG_UP):
            stall = self._take_panic_reader()
            raise Reset(stall if stall and stall.state is VmState.PANICKED else None)
        if event is VmEvent.DIED:
            raise Stalled(self._take_panic_reader() or Stall(VmState.HALTED, "has halted"))
        if event is VmEvent.STOPPED:
            why, _, said = self.qemu.stopped_by.partition("\n")
            raise Stalled(Stall(VmState.STOPPED, f"was stopped by QEMU: {why.rstrip(':.')}", said))
        if event is VmEvent.POWER_OFF:
            raise PoweredOff("it powered off.")
        if event is VmEvent.EXIT:
            raise QemuFailed(self.qemu.describe_exit())
        raise event

    @asynccontextmanager
    async def booting(
        self, deadline: float, seconds: float, spared: tuple[type[VclustError], ...] = ()
    ) -> AsyncIterator[None]:
        """Add a deadline, and the end of the console to any failure that is not `spared`."""
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                with self._allowing_for_gdb(timeout):
                    yield
            return
        except (QemuFailed, Refusal):
            raise
        except TimeoutError:
            fault = f"{self.awaited} within {seconds:g} s (see --boot-timeout)."
            cause = Cause.GUEST
        except VclustError as error:
            if isinstance(error, spared):
                raise
            fault, cause = str(error), error.cause
        self.qemu.drain()
        if self.console.tail.strip():
            evidence = f"{CONSOLE_FOLLOWS}{spawn.excerpt(self.console.tail, 25)}"
        else:  # the time tells a guest that spins from one that a busy host has starved
            used = self.qemu.cpu_seconds()
            evidence = f"Its console is empty. QEMU has had {used:.1f} s of CPU time."
        raise VclustError(f"{fault} {evidence}", cause=cause)

    async def close(self) -> None:
        self.is_closed = True
        self.console.listeners.discard(self._hear)
        self._take_panic_reader()
        self.session.close()
        await self.qemu.stop()
        self.resources.close()

    @contextmanager
    def _allowing_for_gdb(self, timeout: asyncio.Timeout) -> Iterator[None]:
        """The time at a breakpoint does not count."""

        async def put_off() -> None:
            while self.spec.debugging.gdb and not timeout.expired():
                if self.qemu.is_stopped:
                    timeout.reschedule((timeout.when() or 0) + _TICK_SECONDS)
                await asyncio.sleep(_TICK_SECONDS)

        task = asyncio.create_task(put_off())
        try:
            yield
        finally:
            task.cancel()

    def _hear(self, data: bytes) -> None:
        if self._panic_reader.hear(data):
            self._doubt = asyncio.create_task(self._confirm_death())

    async def _confirm_death(self) -> None:
        if not self.session.has_greeted:
            await asyncio.sleep(_DOUBT_SECONDS)
        elif await self.session.proves_alive(_DOUBT_SECONDS):
            self._panic_reader.take()
            return
        self._on_event(VmEvent.DIED)

    def _take_panic_reader(self) -> Stall | None:
        self.qemu.drain()
        if self._doubt:
            self._doubt.cancel()
        if VmEvent.DIED in self._events:
            self._events.remove(VmEvent.DIED)
            if not self._events:
                self._woken.clear()
        return self._panic_reader.take()

    def _on_agent_fault(self, fault: str) -> None:
        if fault:  # else the connection has closed, and EXIT follows
            self._on_event(VclustError(fault, cause=Cause.GUEST))

    def _on_virtiofsd_exit(self, path: str, exited: "asyncio.Future[int]") -> None:
        """QEMU would run on, and whatever touched the mount would hang for ever."""

        def fail() -> None:
            if not self.is_closed:
                how = spawn.describe_exit(exited.result())
                self._on_event(QemuFailed(f"its virtiofsd for {path} {how}."))

        asyncio.get_running_loop().call_later(_QEMU_FIRST_SECONDS, fail)

    def _on_event(self, event: VmEvent | VclustError) -> None:
        """Resets in a row count once."""
        means_nothing = event is VmEvent.HANG_UP and not self.spec.boot.has_init
        if event not in self._events and not means_nothing:
            self._events.append(event)
            self._woken.set()


def _max_inodes() -> int:
    """virtiofsd has each open. A quarter of its descriptors are left for the guest's open files."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1_000_000) * 3 // 4
