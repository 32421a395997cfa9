"""The life of a node agent.

Its launcher writes an `Order` to its stdin, and reads events from its stdout. The agent says that
it is `Listening`, gets the `Introductions`, and says `Linked` once its switch has joined the rest.
The end of stdin, which also comes when the launcher is killed, releases every rank.
"""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.settings import load_settings
from ..jobs.cluster_dir import CONTROL_SOCKET, NODE_SOCKET
from ..jobs.directory import JobDirectory
from ..model.errors import VclustError, cause_of
from ..model.hosts.placement import Endpoint, Placement
from ..model.report import describe
from ..protocol import calls, envelope, events
from ..protocol.events import tell
from ..protocol.hosts import LauncherHost, ScheduledHosts
from ..protocol.listening import accept_all
from ..system import codec, debug_log, sockets, spawn
from ..system.children import Children
from ..system.debug_files import DebugFile
from ..system.directories import host_name
from ..system.loop import in_background, lines_of, read_pipe
from ..system.machine.resources import allow_many_files, allowed_cpus
from ..system.processes import descendants, terminate
from ..vm.devices import Drive
from .clients import ClientServer
from .control import ControlServer
from .host_rank import HostRank
from .messages import (
    GoOn,
    Introductions,
    LaterOrder,
    Order,
    ReleaseServices,
    RunVms,
    StopRanks,
    WarnRanks,
)
from .rank import Node, Rank
from .step_signals import StepSignals

if TYPE_CHECKING:
    from ..network.forwarder import Forwarder
    from .remote_setup import RemoteSetup
    from .vm.rank import VmRank

_LATER_ORDER: Any = LaterOrder
_PRELOADED = {
    "vms": ("node.vm.rank", "node.network", "images.tiny.build"),
    "remote": ("node.remote_setup",),
}


class _Agent:
    def __init__(self, order: Order, lines: AsyncIterator[bytes]) -> None:
        self._order = order
        self._lines = lines
        self._plan = order.plan
        hosts = order.hosts
        if isinstance(hosts, LauncherHost):
            self._host = hosts.host
        else:
            self._host = os.environ.get(hosts.host_variable, "")
        self._ranks: dict[int, Rank] = {}
        self._network: Forwarder | None = None
        self._remote: RemoteSetup | None = None
        self._clients: ClientServer | None = None
        self._control: ControlServer | None = None
        self._vms: dict[int, VmRank] = {}
        self._with_drives: dict[int, VmRank] = {}
        self._stopping: asyncio.Task[None] | None = None
        self._is_linked = self._is_ending = False
        self._is_in_step = False  # the launcher has stopped the services of all hosts
        self._signals: StepSignals | None = None
        self._all_loaded = asyncio.Event()
        self.status = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as held:
            self._life = asyncio.create_task(self._live(held))
            self._take_signals(held)
            if self._order.time_limit:  # for a launcher that has been suspended
                loop.call_later(self._order.time_limit + self._plan.grace + 1, self._time_out)
            await asyncio.wait([self._life])
            self._note_ending()
            await self._begin_to_stop()
        # What a killed host agent left behind has become ours, whatever its environment says.
        terminate(descendants, self._plan.grace)
        if self._clients:
            await self._clients.close(self._plan.grace)
        if self._remote:
            await self._remote.flush(self._plan.grace)
        if not self._life.cancelled():
            self._life.result()

    def _take_signals(self, held: AsyncExitStack) -> None:
        loop, hosts = asyncio.get_running_loop(), self._order.hosts
        if isinstance(hosts, ScheduledHosts) and hosts.signals_warn:
            # The launcher of a job that saves itself needs the VMs until Slurm's KILL.
            end = None if self._plan.request.ckpt else partial(self._end, 128 + signal.SIGTERM)
            self._signals = StepSignals(self._ranks, self._ask_about_term, end)
            held.callback(self._signals.close)
            return
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._end, 128 + number)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's, for the job's script
            loop.add_signal_handler(number, tell, events.Signalled(self._host, number))

    def _ask_about_term(self) -> bool:
        """Return whether an answer can come."""
        self._tell(events.Terminated())
        return self._is_linked

    def _obey(self, order: LaterOrder) -> None:
        match order:
            case StopRanks():
                self._is_in_step = True
                self._begin_to_stop()
            case WarnRanks(number, is_for_script):
                for rank in self._ranks.values():
                    rank.warn(number, self._plan.script_key if is_for_script else "")
            case RunVms():
                self._all_loaded.set()
            case ReleaseServices(ranks):
                for number in self._ranks.keys() & ranks:
                    if service := self._ranks[number].own_service:
                        service.released.set()
            case GoOn() if self._signals:
                self._signals.go_on()

    def _begin_to_stop(self) -> "asyncio.Task[None]":
        self._stopping = self._stopping or asyncio.create_task(self._stop_ranks())
        return self._stopping

    async def _stop_ranks(self) -> None:
        """Stop all ranks. VMs with drives go last, since they may hold what the others write."""
        if self._clients:
            self._clients.note_ending()
        if self._control:
            await self._control.hang_up(self._plan.grace)

        if self._network:  # a VM may have to write to another's volume
            self._network.set_faults(())
        await asyncio.gather(*(vm.unpause_for_end() for vm in self._vms.values()))
        if stack := self._plan.request.stack:
            from .stack.stopping import stop_services

            await stop_services(stack, self._ranks, self._is_in_step)

        async def stop(number: int, vm: "VmRank") -> None:
            await vm.stop()
            tell(events.DrivesClosed(number, vm.drive_fault))

        others = (rank for number, rank in self._ranks.items() if number not in self._with_drives)
        await asyncio.gather(*(rank.stop() for rank in others))
        await asyncio.gather(*(stop(*pair) for pair in self._with_drives.items()))

    def _end(self, status: int) -> None:
        if not self._is_ending:
            self.status = status
            self._note_ending()
            self._life.cancel()

    def _note_ending(self) -> None:
        self._is_ending = True
        if self._clients:
            self._clients.note_ending()

    def _time_out(self) -> None:
        tell(events.TimeIsUp())
        self._end(0)

    def _tell(self, event: events.Event) -> None:
        """Tell the launcher, unless the job is ending: a scheduler's TERM ends the VMs too."""
        if not self._is_ending:
            debug_log.debug("%r", event)
            tell(event)

    async def _live(self, held: AsyncExitStack) -> None:
        try:
            self._settings = load_settings()
            tell(await self._open(held))
            if text := await anext(self._lines, None):
                if self._remote and self._network:
                    endpoints = envelope.read(text, Introductions).endpoints
                    await self._network.link(Path(self._order.job.job_dir), endpoints)
                tell(events.Linked(self._host))
                self._is_linked = True
            async for text in self._lines:
                self._obey(codec.decode(text, _LATER_ORDER))
        except (VclustError, OSError) as error:
            tell(events.Failed(f"on {self._host}, {describe(error)}", cause_of(error)))

    async def _open(self, held: AsyncExitStack) -> events.Listening:
        """Start the ranks, and take connections."""
        hosts = self._order.hosts
        if isinstance(hosts, LauncherHost):
            directory = Path(hosts.cluster_dir)
            placement = Placement.from_runs(self._order.placement)
            self._start(directory, placement, None, held)
            endpoint = Endpoint(self._host, host_name(), "", 0, str(directory / NODE_SOCKET))
            return events.Listening(endpoint, tuple(slot.cores for slot in placement.slots))
        from .remote_setup import RemoteSetup

        remote = self._remote = RemoteSetup(self._settings, self._order, hosts, held)
        servers = self._start(*remote.settle(self._order.job.cluster), hosts, held)
        return await remote.open(*servers, self._network)

    def _start(
        self,
        directory: Path,
        placement: Placement,
        hosts: ScheduledHosts | None,
        held: AsyncExitStack,
    ) -> tuple[ClientServer, ControlServer]:
        job_dir = Path(self._order.job.job_dir)
        held.callback(DebugFile(JobDirectory(job_dir).debug_logs / f"node-{self._host}.log").close)
        node = Node(
            job=self._order.job,
            placement=placement,
            plan=self._plan,
            settings=self._settings,
            cluster_dir=directory,
            job_dir=job_dir,
            ssh_secret=self._order.ssh_secret,
            children=Children(),
            starting=asyncio.Semaphore(max(4, 2 * len(allowed_cpus()))),
            tell=self._tell,
            networks=self._remote.networks if self._remote else (),
            variables=hosts.variables if hosts else {},
            gpus_per_rank=hosts.gpus_per_rank if hosts else None,
            has_own_cores=(
                self._remote.has_own_cores if self._remote else self._plan.request.exclusive
            ),
            all_loaded=self._all_loaded,
        )
        here = placement.ranks_on(self._host)
        slots = [placement.slots[rank] for rank in here]
        clients = self._clients = ClientServer(self._ranks, slots, placement.host_count)
        control = self._control = ControlServer(node, self._ranks, clients, partial(self._end, 0))

        in_background(clients.listen(sockets.listen(directory / NODE_SOCKET)))
        in_background(accept_all(sockets.listen(directory / CONTROL_SOCKET), control.serve_socket))
        if node.plan.all_specs:
            vms = [it for it in here if placement.slots[it].is_vm]
            self._start_vms(node, vms, held)
            control.network = self._network
        self._ranks |= {rank: HostRank(node, rank) for rank in here if rank not in self._ranks}
        return clients, control

    def _start_vms(self, node: Node, ranks: list[int], held: AsyncExitStack) -> None:
        from ..network.nat import with_nat
        from ..vm.host_check import for_this_host, savable
        from .network import start_switches
        from .vm.rank import VmRank
        from .vm.site_devices import with_site_devices
        from .vm.starter import Starter
        from .vm.warm_images import WarmImages

        planned = {rank: node.plan.spec(rank, node.placement.slots[rank]) for rank in ranks}
        qemus, specs, reporter = {}, {}, calls.Forwarder(tell)
        for wanted in set(planned.values()):
            qemus[wanted], specs[wanted] = for_this_host(node.settings, wanted, reporter)
            if node.plan.request.ckpt:
                specs[wanted] = savable(node.settings, qemus[wanted], specs[wanted])
        specs = dict(zip(specs, with_nat(node.settings, specs.values(), reporter), strict=True))
        self._network = start_switches(node, self._host)
        warm_images = WarmImages(node)
        held.push_async_callback(warm_images.close)
        lender = self._remote or self._order.hosts
        lent = iter(() if isinstance(lender, ScheduledHosts) else lender.devices)
        for rank, wanted in planned.items():
            qemu, spec = qemus[wanted], specs[wanted]
            spec = with_site_devices(node, rank, spec, qemu, next(lent, []))
            starter = Starter(node, rank, qemu, spec, warm_images, self._network)
            self._ranks[rank] = self._vms[rank] = vm = VmRank(node, rank, starter)
            if wanted.all(Drive):
                self._with_drives[rank] = vm


async def _serve() -> int:
    lines = lines_of(await read_pipe(sys.stdin.buffer))
    if not (order := await anext(lines, None)):
        return 0
    agent = _Agent(envelope.read(order, Order), lines)
    await agent.run()
    return agent.status


def main() -> None:
    """Run a node agent. The arguments `vms` and `remote` say what to import ahead of the order.

    srun holds the order back until every host has started its agent. With `announce=VARIABLE`
    this one first says `Started`, with the host that the variable names, to show who is missing.
    """
    for name, _, variable in (argument.partition("=") for argument in sys.argv[1:]):
        if name == "announce":
            tell(events.Started(os.environ.get(variable, "")))
    for module in (it for argument in sys.argv[1:] for it in _PRELOADED.get(argument, ())):
        __import__(f"vclust.{module}")
    with suppress(ValueError):  # msgspec studies a type at its first use
        codec.convert({}, Order)
    allow_many_files()
    spawn.adopt_orphans()
    # The launcher is waiting, and the interpreter has nothing left to tidy.
    os._exit(asyncio.new_event_loop().run_until_complete(_serve()))
