"""Chooses the options that get VMs of different sizes what they need together.

Slurm's tasks are all alike, so such VMs are packed onto a number of hosts first. Every host is then
asked for the CPUs and the memory of the fullest. Slurm itself says whether it has such hosts.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial

from ....model.errors import VclustError
from ....model.request import Request
from ....model.scheduler_options import Option, number_of, value_of
from ....model.units import parse_size
from ....system.debug_log import ignored
from ...scheduled import packing
from ...scheduled.packing import Size
from ...scheduled.placement import HOST_OVERHEAD, is_packed, sizes_of
from ..host_lists import parse_hosts
from .memory import Trial, is_exact_per_cpu, same_on_each

_HOST_COUNTS = 8  # that are tried one by one


def choose(
    request: Request, stated: Sequence[Option], try_out: Trial, try_tasks: Trial, sizes_memory: bool
) -> list[Option] | None:
    """Choose the options for packed hosts.

    Return None if it is better to ask for the largest VM's size for each task.

    `try_out` is for tasks of one CPU, and `try_tasks` for such as the largest VM.
    Without `sizes_memory`, the job's memory is not vclust's to choose.
    """
    sizes = sizes_of(request)
    if not is_packed(request) or not (sizes_memory or len({it.cpus for it in sizes}) > 1):
        return None
    whole, most_ranks = (
        packing.total(sizes),
        number_of(stated, "ntasks-per-node") or packing.UNLIMITED,
    )
    least_cpus = number_of(stated, "mincpus")

    def cost(cpus: int, memory: int) -> float:
        return cpus / whole.cpus + (memory / whole.memory if sizes_memory else 0)

    @cache
    def rooms_of(hosts: int) -> list[Size]:
        """What each of that many hosts could be asked for, the cheapest first."""
        peaks = (packing.peak(sizes, it) for it in packing.plans(sizes, hosts, most_ranks))
        rooms = {Size(max(it.cpus, least_cpus), it.memory + HOST_OVERHEAD) for it in peaks}
        return sorted(rooms, key=lambda it: (cost(it.cpus, it.memory), it))

    accepted = cache(partial(_accepted, try_out, None if sizes_memory else _stated_memory(stated)))
    counts = _host_counts(stated, len(sizes), most_ranks)
    if len(counts) > _HOST_COUNTS:
        # Pass over those at which not even one host is large enough.
        def has_host(hosts: int) -> bool:
            return any(accepted(1, room) for room in rooms_of(hosts))

        if not has_host(counts[0]):
            counts = counts[bisect_left(counts, True, key=has_host) :] or counts
    largest = Size(*map(max, zip(*sizes, strict=True)))
    by_task = cost(len(sizes) * largest.cpus, len(sizes) * (largest.memory + HOST_OVERHEAD))
    suits_tasks = cache(partial(is_exact_per_cpu, request, try_tasks))
    for hosts in counts[:_HOST_COUNTS]:
        for room in rooms_of(hosts):
            is_dearer = cost(hosts * room.cpus, hosts * room.memory) >= by_task
            if is_dearer and (not sizes_memory or suits_tasks()):
                return None
            if options := accepted(hosts, room):
                return options
    return None


def _accepted(try_out: Trial, given: int | None, hosts: int, room: Size) -> list[Option] | None:
    """The options for such hosts, if Slurm would grant them.

    `given` is the user's own --mem, or 0 for another such option. With None, vclust asks.
    """

    def options(cpus: int) -> list[Option]:
        memory = [Option("mem", f"{room.memory}M")] if given is None else []
        return [*same_on_each(hosts, cpus), *memory]

    if not (grant := try_out(options(room.cpus))) or grant.hosts != hosts:
        return None
    # Slurm would add CPUs to keep to its MaxMemPerCPU, and does not check in a trial that it can.
    if (cpus := grant.cpus_for(room.memory if given is None else given)) > room.cpus:
        return options(cpus) if try_out(options(cpus)) else None
    return options(room.cpus)


def _stated_memory(stated: Sequence[Option]) -> int:
    with ignored(VclustError):  # Slurm will say what is wrong with it
        return parse_size(value_of(stated, "mem") or "0")
    return 0


def _host_counts(stated: Sequence[Option], rank_count: int, most_ranks: int) -> range:
    """The numbers of hosts that the job's other options allow."""
    least, most = -(-rank_count // most_ranks), rank_count
    if nodes := value_of(stated, "nodes"):
        if not (found := re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", nodes)):
            return range(0)
        least, most = max(least, int(found[1])), min(most, int(found[2] or found[1]))
    elif listed := value_of(stated, "nodelist"):
        with ignored(VclustError):
            least = max(least, len(set(parse_hosts(listed))))
    return range(least, most + 1)
