"""All that one QEMU needs on its host: its devices' backends, and their side processes."""

import asyncio
import os
import resource
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, assert_never

from msgspec.structs import replace

from ...model.definition import vm_name
from ...model.request import Mount
from ...network.forwarder import Forwarder
from ...network.nat import passt_command
from ...network.offloads import open_adapter
from ...network.taps import open_spare_tap, open_tap, open_vhost
from ...system import spawn
from ...system.directories import make_directory
from ...system.files import copy_data
from ...vm import devices
from ...vm.boot.cloud_init import CloudInitBoot
from ...vm.boot.initramfs import InitramfsBoot
from ...vm.qemu.binary import Qemu
from ...vm.qemu.command_line import command_line, ram_in_file
from ...vm.spec import checked_mount
from ..rank import Node
from .storage import VmStorage

if TYPE_CHECKING:
    from .shares.seccomp import Policy

_ADAPTER_HUBS = 100  # the first one's number


class VmResources:
    """One QEMU's resources, on one exit stack."""

    def __init__(self, node: Node, storage: VmStorage, network: Forwarder | None) -> None:
        self._node = node
        self._network = network
        self._held = ExitStack()
        self._passed = self._held.enter_context(ExitStack())  # needed only until QEMU has them
        self._ram = ""
        self._adapters: list[str] = []  # QEMU's arguments for them
        self._is_incoming = False
        self.storage = storage
        self.rank, self.spec, self.links = storage.rank, storage.spec, storage.links
        self.fds: list[int] = []  # all that QEMU is to inherit
        self.virtiofsds: list[tuple[Mount, asyncio.Future[int]]] = []  # each with its exit
        self.top = devices.ROOT_NODE  # QEMU's name for the overlay
        # QEMU's names of temporary overlays, each with the disk that it is to be merged into.
        self.unmerged: dict[str, str] = {}

    async def attach(self, memory: int | None = None, is_incoming: bool = False) -> None:
        """Open everything. A VM whose state `is_incoming` may begin with that file's `memory`."""
        self._is_incoming = is_incoming
        copies: list[Callable[[], None]] = []
        if memory is not None and self.spec.uses_virtiofs:
            copy = os.memfd_create("ram")
            self._passed.callback(os.close, copy)
            self.map_memory(copy, is_written=True)
            copies.append(partial(copy_data, memory, copy))
        elif memory is not None:
            self.map_memory(memory, is_written=False)
        await self.storage.fill(copies)
        self._boot = self.storage.boot
        self.fds += (*(layer.fd for layer in self.storage.layers), *self.storage.servers[1])
        self._backends = [self._open_backend(device) for device in self.spec.devices]

    def map_memory(self, fd: int, is_written: bool) -> None:
        self._ram = ram_in_file(fd, is_written)
        self.fds.append(fd)

    def command_line(self, qemu: Qemu, name: str) -> list[str]:
        spec = replace(self.spec, boot=self._boot)
        argv = command_line(qemu, spec, name, self._backends, self._ram) + self.storage.servers[0]
        argv += self._adapters
        return [*argv, "-incoming", "defer"] if self._is_incoming else argv

    def guard(self) -> AbstractContextManager[Callable[[], None] | None]:
        """The block in which to start QEMU. It gives the function to pass as `confine`."""
        shares = self.spec.all(devices.Share)
        is_writing = any(it.kind == "9p" and not it.mount.read_only for it in shares)
        return self._guard() if is_writing else nullcontext()

    def hand_over(self) -> None:
        """Close this process's copies of the descriptors that QEMU now has."""
        self._passed.close()

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        """The block until a `Guest` has them."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._held.close()

    def _open_backend(self, device: devices.AnyDevice) -> str:
        match device:
            case devices.AgentPort():
                self.agent, fd = self._socket_pair()
                return str(fd)
            case devices.Card(has_offloads=True):
                return self._open_with_offloads(device)
            case devices.Card(network=network):
                return self._open_network(network)
            case devices.NatCard(kind="passt"):
                ours, fd = self._socket_pair()
                with ours:
                    argv = passt_command(self._node.settings, ours.fileno())
                    self._start_daemon(argv, ours.fileno())
                return str(fd)
            case devices.RootDisk():
                return str(self.storage.overlay)
            case devices.BlankDisk(index=index):
                return str(self.storage.blank_disks[index])
            case devices.ModulesDisk():
                assert isinstance(self._boot, InitramfsBoot)
                return self._boot.modules
            case devices.Drive(path=path):
                return path
            case devices.CloudInitDisk(role=role):
                boot = self.spec.boot
                assert isinstance(boot, CloudInitBoot)
                return boot.seed if role == "seed" else boot.runtime
            case devices.Share(kind="virtiofs", mount=mount):
                return str(self._start_virtiofsd(checked_mount(mount)))
            case devices.Share(mount=mount):
                if mount.host:
                    return checked_mount(mount).host
                return str(make_directory(self._node.cluster_dir / "empty"))
            case devices.HostDevice():
                # The helper has raised the hard limit. Slurm then sets the soft one.
                most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
                resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
                return ""
            case devices.NatCard() | devices.Controller() | devices.Video():
                return ""
        assert_never(device)

    def _open_network(self, card: int) -> str:
        """A tap of the site's, else a switch. A card that is on no network leads nowhere."""
        if not self._network or card >= len(self.links):
            return f"hubport,hubid={card}" if card else f"socket,fd={self._socket_pair()[1]}"
        if tap := self._tap_of(card):
            return f"tap,fd={self._pass(open_tap(tap, has_offloads=False))}"
        number = self.links[card][0].number
        return f"socket,fd={self._pass(self._network.connect(self.rank, number))}"

    def _open_with_offloads(self, card: devices.Card) -> str:
        if not self._network:
            fd = self._pass(open_spare_tap(self._node.networks[0].spare_tap))
        elif tap := self._tap_of(card.network):
            fd = self._pass(open_tap(tap, has_offloads=True))
        else:  # it was saved on a tap. A hub in QEMU joins the adapter's far end to the switch
            fd, far_end = map(self._pass, open_adapter())
            hub = _ADAPTER_HUBS + card.network
            for end, netdev in enumerate((f"tap,fd={far_end}", self._open_network(card.network))):
                name = f"adapter{card.network}-{end}"
                self._adapters += ("-netdev", f"{netdev},id={name}")
                self._adapters += ("-netdev", f"hubport,hubid={hub},netdev={name},id={name}-port")
        return f"tap,fd={fd}" + (f",vhostfd={self._pass(open_vhost())}" if card.uses_vhost else "")

    def _tap_of(self, card: int) -> str | None:
        """The tap of a card that is on one of the site's networks."""
        networks = self._node.networks
        if card < len(self.links) and (number := self.links[card][0].number) < len(networks):
            return networks[number].taps[self._node.placement.index_on_host(self.rank)]
        return None

    def _start_virtiofsd(self, mount: Mount) -> int:
        """Return QEMU's end of the connection."""
        from ...vm.virtiofsd import find_virtiofsd
        from .shares import virtiofs

        daemon = find_virtiofsd(self._node.settings, mount.read_only)
        with virtiofs.connection(self._node.cluster_dir) as (listener, end):
            self._pass(end)
            with self._guard(virtiofs.policy_for(daemon, mount)) as confine:
                argv = virtiofs.virtiofsd_command(daemon, mount, listener)
                self.virtiofsds.append((mount, self._start_daemon(argv, listener, confine)))
        return end

    def _start_daemon(
        self, argv: Sequence[str], fd: int, confine: Callable[[], None] | None = None
    ) -> "asyncio.Future[int]":
        return self._held.enter_context(_side_process(self._node, self.rank, argv, fd, confine))

    def _guard(self, policy: "Policy | None" = None) -> AbstractContextManager[Callable[[], None]]:
        from .shares.guard import ShareGuard
        from .shares.seccomp import Policy

        return self._held.enter_context(closing(ShareGuard(policy or Policy()))).starting()

    def _socket_pair(self) -> tuple[socket.socket, int]:
        """This process's end of a new connection, and QEMU's."""
        ours, theirs = socket.socketpair()
        return self._held.enter_context(ours), self._pass(theirs.detach())

    def _pass(self, fd: int) -> int:
        self._passed.callback(os.close, fd)
        self.fds.append(fd)
        return fd


@contextmanager
def _side_process(
    node: Node, rank: int, argv: Sequence[str], fd: int, confine: Callable[[], None] | None
) -> Iterator["asyncio.Future[int]"]:
    """A device's daemon, which also ends by itself when QEMU hangs up. Yield its exit."""
    with (node.job_dir / f"logs/{vm_name(rank)}.log").open("ab") as errors:
        child = spawn.start(argv, stderr=errors, fds=[fd], parent_death=spawn.KILL, confine=confine)
    try:
        yield node.children.watch(child)
    finally:
        node.children.send_signal(child, spawn.KILL)
