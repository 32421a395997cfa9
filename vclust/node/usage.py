"""Measures what the ranks of one host use. Nothing here asks a guest."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..network import taps
from ..network.forwarder import Forwarder
from ..protocol.usage_calls import Counters, RankUsage
from ..system.debug_log import ignored
from ..vm.qemu.process import QemuFailed
from .host_rank import HostRank
from .rank import Node, Rank
from .vm.guest import Guest
from .vm.rank import VmRank

if TYPE_CHECKING:
    from psutil import Process

_QEMU_SECONDS = 0.5
# A QEMU that has yet to answer is not asked again, so that questions do not pile up.
_unanswered: "dict[Guest, asyncio.Task[tuple[int, int] | None]]" = {}


async def measure(
    node: Node, network: Forwarder | None, ranks: Mapping[int, Rank]
) -> list[RankUsage]:
    guests = {rank: guest for rank, it in ranks.items() if (guest := _guest_of(it))}
    agents = {r: pid for r, it in ranks.items() if isinstance(it, HostRank) and (pid := it.pid)}
    disks = await _disks_of(guests)
    on_switches = await network.traffic() if network else {}
    qemus = {rank: guest.qemu.pid for rank, guest in guests.items()}
    found = await asyncio.to_thread(_of_processes, qemus, agents)
    on_taps = await asyncio.to_thread(taps.traffic) if node.networks else {}
    for rank in guests.keys() & found.keys():
        index = node.placement.index_on_host(rank)
        cards = [on_taps.get(it.taps[index], (0, 0)) for it in node.networks]
        received, sent = map(sum, zip(on_switches.get(rank, (0, 0)), *cards, strict=True))
        read, written = disks.get(rank, (None, None))
        found[rank] = replace(
            found[rank], disk_read=read, disk_written=written, net_received=received, net_sent=sent
        )
    slots = ((rank, node.placement.slots[rank]) for rank in ranks)
    full = {rank for rank, guest in guests.items() if guest.qemu.lacks_space}
    return [
        RankUsage(rank, it.template, it.host, it.cpus, it.memory, found.get(rank), rank in full)
        for rank, it in slots
    ]


def _guest_of(rank: Rank) -> Guest | None:
    """A rank's guest. None if it is off, or no VM."""
    guest = rank.starter.guest if isinstance(rank, VmRank) else None
    return guest if guest and not guest.is_closed else None


async def _disks_of(guests: Mapping[int, Guest]) -> dict[int, tuple[int, int]]:
    """The bytes that each has read and written, if its QEMU answers in time."""
    for guest in set(guests.values()) - _unanswered.keys():
        _unanswered[guest] = asyncio.create_task(_ask_about_disks(guest))
    asked = {rank: _unanswered[guest] for rank, guest in guests.items()}
    if asked:
        await asyncio.wait(asked.values(), timeout=_QEMU_SECONDS)
    return {rank: sums for rank, it in asked.items() if it.done() and (sums := it.result())}


async def _ask_about_disks(guest: Guest) -> tuple[int, int] | None:
    try:
        disks = [it["stats"] for it in await guest.qemu.execute("query-blockstats")]
    except QemuFailed:  # it has no monitor yet, or no more
        return None
    finally:
        del _unanswered[guest]
    return sum(it["rd_bytes"] for it in disks), sum(it["wr_bytes"] for it in disks)


def _of_processes(qemus: Mapping[int, int], agents: Mapping[int, int]) -> dict[int, Counters]:
    """From the pid of each rank. One that has just exited is left out."""
    import psutil

    found, children = {}, defaultdict[int, list[psutil.Process]](list)
    for rank, pid in qemus.items():
        with ignored(psutil.Error):
            process = psutil.Process(pid)
            cpu_seconds, resident = sum(process.cpu_times()[:2]), process.memory_info().rss
            found[rank] = Counters(pid, time.monotonic(), cpu_seconds, resident)
    for process in psutil.Process().children(recursive=True) if agents else ():
        with ignored(psutil.Error):
            children[process.ppid()].append(process)
    for rank, pid in agents.items():
        with ignored(psutil.Error):
            family = [psutil.Process(pid)]
            for member in family:
                family += children.pop(member.pid, [])
            found[rank] = _of_family(family)
    return found


def _of_family(family: "list[Process]") -> Counters:
    """The kernel adds what a process has used to the parent that reaps it."""
    import psutil

    cpu_seconds, resident, read, written = 0.0, 0, 0, 0
    for process in family:
        with ignored(psutil.Error):
            cpu_seconds += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss
            with ignored(AttributeError):  # the kernel does not count them
                disk = process.io_counters()
                read, written = read + disk.read_bytes, written + disk.write_bytes
    return Counters(family[0].pid, time.monotonic(), cpu_seconds, resident, read, written)
