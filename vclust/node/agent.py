"""The life of a node agent.

Its launcher writes an order to its stdin, and reads events from its stdout. The end of stdin,
which also comes when the launcher is killed, releases every rank. So does `end` at the gateway.
If VMs have drives, a line `stop` comes first, and `drives` then tells how each of those has ended.

Under a scheduler, each agent then says `hello`, gets a line with all hosts' endpoints, and says
`linked` once its switch has joined the others. Under Slurm it says `here` before all that.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.settings import load_settings
from ..jobs.cluster_dir import NODE_SOCKET
from ..jobs.record import Job
from ..model.errors import VclustError, describe
from ..model.placement import Placement
from ..model.report import Reporter
from ..system import sockets, spawn
from ..system.children import Children
from ..system.codec import convert
from ..system.processes import descendants, terminate
from ..system.resources import allow_many_files, allowed_cpus
from .clients import ClientServer
from .events import tell
from .host_rank import HostRank
from .plan import Plan
from .rank import Node, Rank

if TYPE_CHECKING:
    from ..network.switch import Switch
    from .remote_setup import RemoteSetup
    from .vm.rank import VmRank

_MAX_ORDER = 256 << 20


class _ToLauncher(Reporter):
    def notice(self, text: str) -> None:
        tell(event="notice", text=text)

    def progress(self, text: str | None) -> None:
        if text:
            tell(event="progress", text=text)


class _Agent:
    def __init__(self, order: dict[str, Any], orders: asyncio.StreamReader) -> None:
        self._order = order
        self._orders = orders
        self._job = convert(order["job"], Job)
        self._plan = Plan.from_json(order["plan"])
        self._host = order.get("host") or os.environ.get(order["remote"]["host_variable"], "")
        self._ranks: dict[int, Rank] = {}
        self._switch: Switch | None = None
        self._outpost: RemoteSetup | None = None
        self._clients: ClientServer | None = None
        self._with_drives: dict[int, VmRank] = {}
        self._stopping: asyncio.Task[None] | None = None
        self._is_ending = False
        self.status = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as held:
            self._life = asyncio.create_task(self._live(held))
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                loop.add_signal_handler(number, self._end, 128 + number)
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's, for the job's script
                event = partial(tell, event="signal", host=self._host, number=number)
                loop.add_signal_handler(number, event)
            if self._order["time_limit"]:  # for a launcher that has been suspended
                loop.call_later(self._order["time_limit"] + self._plan.grace + 1, self._time_out)
            await asyncio.wait([self._life])
            self._note_ending()
            await self._begin_to_stop()
        # What a killed host agent left behind has become ours, whatever its environment says.
        terminate(descendants, self._plan.grace)
        if self._clients:
            await self._clients.close(self._plan.grace)
        if self._outpost and self._outpost.gateway:
            await self._outpost.gateway.close(self._plan.grace)
        if not self._life.cancelled():
            self._life.result()

    def _begin_to_stop(self) -> "asyncio.Task[None]":
        self._stopping = self._stopping or asyncio.create_task(self._stop_ranks())
        return self._stopping

    async def _stop_ranks(self) -> None:
        """VMs with drives go last, since they may hold what the others write."""
        if self._clients:
            self._clients.note_ending()
            await self._clients.end_operations(self._plan.grace)

        async def stop(number: int, vm: "VmRank") -> None:
            await vm.stop()
            tell(event="drives", rank=number, fault=vm.drive_fault)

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
        tell(event="timeout")
        self._end(0)

    def _tell(self, **event: Any) -> None:
        """A scheduler's TERM reaches the VMs too, and their end is then no news."""
        if not self._is_ending:
            tell(**event)

    async def _live(self, held: AsyncExitStack) -> None:
        try:
            self._settings = load_settings()
            if "remote" in self._order:
                await self._start_remotely(held)
            else:
                placement = Placement.from_json(self._order["placement"])
                self._start(Path(self._order["cluster_dir"]), placement, held)
            while await self._orders.readline():
                self._begin_to_stop()
        except (VclustError, OSError) as error:
            tell(event="gone", text=f"on {self._host}, {describe(error)}")

    async def _start_remotely(self, held: AsyncExitStack) -> None:
        from .remote_setup import RemoteSetup

        outpost = self._outpost = RemoteSetup(self._settings, self._order, held)
        directory, placement = outpost.settle(self._job.cluster)
        clients = self._start(directory, placement, held)
        greeting = await outpost.open(clients.admit, partial(self._end, 0), self._switch)
        tell(event="hello", host=self._host, **greeting)
        if introductions := await self._orders.readline():
            if self._switch and not outpost.networks:
                await outpost.link(json.loads(introductions)["endpoints"])
            tell(event="linked", host=self._host)

    def _start(self, directory: Path, placement: Placement, held: AsyncExitStack) -> ClientServer:
        node = Node(
            job=self._job,
            placement=placement,
            plan=self._plan,
            settings=self._settings,
            cluster_dir=directory,
            job_dir=Path(self._order["job_dir"]),
            ssh_secret=self._order["ssh_secret"],
            children=Children(),
            starting=asyncio.Semaphore(max(4, 2 * len(allowed_cpus()))),
            tell=self._tell,
            networks=self._outpost.networks if self._outpost else (),
            variables=self._order.get("variables", {}),
        )
        here, listener = placement.ranks_on(self._host), sockets.listen(directory / NODE_SOCKET)
        self._clients = ClientServer(listener, node, self._ranks, here)
        if node.plan.all_designs:
            self._start_vms(node, [rank for rank in here if placement.slots[rank].is_vm], held)
        self._ranks |= {rank: HostRank(node, rank) for rank in here if rank not in self._ranks}
        return self._clients

    def _start_vms(self, node: Node, ranks: list[int], held: AsyncExitStack) -> None:
        from ..network.switch import Switch
        from ..vm.host_tools import equip
        from .vm.rank import VmRank
        from .vm.warm_images import WarmImages

        plan, slots = node.plan, node.placement.slots
        designs = [plan.design(rank, slots[rank]) for rank in ranks]
        kits = {design: equip(node.settings, design, _ToLauncher()) for design in set(designs)}
        snapshots = WarmImages(node)
        self._switch = Switch(asyncio.get_running_loop())
        held.push_async_callback(snapshots.close)
        for rank, design in zip(ranks, designs, strict=True):
            self._ranks[rank] = vm = VmRank(node, rank, kits[design], snapshots, self._switch)
            if design.drives:
                self._with_drives[rank] = vm


async def _serve() -> int:
    orders = asyncio.StreamReader(_MAX_ORDER)
    protocol = asyncio.StreamReaderProtocol(orders)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    order = await orders.readline()
    if not order.endswith(b"\n"):
        return 0
    agent = _Agent(json.loads(order), orders)
    await agent.run()
    return agent.status


def main() -> None:
    """The arguments `vms` and `remote` say what to import while the order is on its way.

    srun holds the order back until every host has started its agent. With `announce=VARIABLE`
    this one first says `here`, with the host that the variable names, to show who is missing.
    """
    for name, _, variable in (argument.partition("=") for argument in sys.argv[1:]):
        if name == "announce":
            tell(event="here", host=os.environ.get(variable, ""))
    for argument, module in (("vms", "vm.rank"), ("remote", "remote_setup")):
        if argument in sys.argv[1:]:
            __import__(f"vclust.node.{module}")
    allow_many_files()
    spawn.adopt_orphans()
    # The launcher is waiting, and the interpreter has nothing left to tidy.
    os._exit(asyncio.new_event_loop().run_until_complete(_serve()))
