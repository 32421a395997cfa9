"""Fits a request to what a job holds."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice, repeat
from typing import NamedTuple

from ...model.definition import Template
from ...model.errors import UsageError
from ...model.hosts.placement import Placement, Slot
from ...model.request import MAX_CPUS, Request
from ...model.scheduler_options import parse_options, value_of
from ...model.units import format_size
from ...system.debug_log import ignored
from . import packing
from .packing import UNLIMITED, Packing, Size

HOST_OVERHEAD = 192  # MiB for the node agent, and on the first host the launcher and etcd


class Share(NamedTuple):
    """What a job holds on one host."""

    cpus: Sequence[int]  # the scheduler's own numbers
    memory: int  # MiB; 0 if it is not counted
    gpus: int = 0


def sizes_of(request: Request) -> list[Size]:
    """What each rank takes of its host, overhead included."""
    templates = request.templates()
    sizes = {it: Size(request.cpus_of(it), request.memory(it) + it.overhead) for it in {*templates}}
    return [sizes[it] for it in templates]


def is_packed(request: Request) -> bool:
    """Whether its ranks differ in size, so that it matters which of them share a host."""
    return len(set(sizes_of(request))) > 1 and not any(it.full_node for it in request.catalogue)


def memory_for(request: Request, ranks: int) -> int:
    """The MiB with which a host can hold any that many of a request's ranks."""
    return _memory_steps(request)[:ranks][-1]


def _memory_steps(request: Request) -> list[int]:
    """What a host needs for the largest rank, for the two largest, and so on."""
    sizes = sorted((request.memory(it) + it.overhead for it in request.templates()), reverse=True)
    return list(accumulate(sizes, initial=HOST_OVERHEAD))[1:]


def spread(count: int, room: Sequence[int]) -> list[int]:
    """Spread ranks as evenly as each host's room allows; earlier hosts take the odd ones."""
    rounds = heapq.merge(*(zip(range(places), repeat(host)) for host, places in enumerate(room)))
    counts = Counter(host for _, host in islice(rounds, count))
    return [counts[host] for host in range(len(room))]


def hosts_in(
    request: Request,
    shares: Sequence[Share],
    tasks: Sequence[int],
    gpus_each: int = 0,
    most_ranks: int = UNLIMITED,
) -> Packing:
    """Choose each rank's host. `most_ranks` on one host is a wish, kept if they fit so."""
    if not is_packed(request):
        return in_blocks(_counts_in(request, shares, tasks, gpus_each))
    sizes = sizes_of(request)
    rooms = [
        Size(
            len(it.cpus),
            it.memory - HOST_OVERHEAD if it.memory else UNLIMITED,
            it.gpus // gpus_each if gpus_each else UNLIMITED,
        )
        for it in shares
    ]
    if sum(tasks) >= len(sizes):
        by_tasks = in_blocks(spread(len(sizes), tasks[: len(rooms)]))
        if len(by_tasks) == len(sizes) and packing.holds(sizes, by_tasks, rooms):
            return by_tasks
    wished = tuple(it._replace(ranks=min(it.ranks, most_ranks)) for it in rooms)
    shrinking = tuple(it._replace(memory=UNLIMITED) for it in rooms)
    for limits in dict.fromkeys((wished, tuple(rooms))):
        if found := packing.pack(sizes, limits):
            return found
    with ignored(UsageError):  # it may have room for the largest rank in each one's place
        return in_blocks(_counts_in(request, shares, tasks, gpus_each))
    if found := packing.pack(sizes, shrinking):
        return found
    held = ", ".join(str(len(it.cpus)) for it in shares[:8]) + (", ..." if shares[8:] else "")
    gpus = f", with GPUs for {sum(it.ranks for it in rooms)} ranks" if gpus_each else ""
    raise UsageError(
        f"{request.definition} needs {packing.total(sizes).cpus} CPUs, up to {request.most_cpus} "
        f"for one VM, and does not fit this allocation, whose hosts have {held}{gpus}.",
        "Ask for less, or leave the allocation.",
    )


def in_blocks(counts: Sequence[int]) -> Packing:
    return [host for host, count in enumerate(counts) for _ in range(count)]


def _counts_in(
    request: Request, shares: Sequence[Share], tasks: Sequence[int], gpus_each: int
) -> list[int]:
    """Count the ranks for each host: by the job's tasks if they fit, else by CPUs and memory."""
    count, each = len(request.templates()), request.most_cpus
    room = [len(share.cpus) // each for share in shares]
    if sum(room) < count:
        raise UsageError(
            f"{request.definition} needs room for {count} VMs of {each} CPUs, and this "
            f"allocation's {sum(len(share.cpus) for share in shares)} CPUs have room for "
            f"{sum(room)}.",
            "Ask for less, or leave the allocation.",
        )
    if gpus_each:
        room = [min(most, it.gpus // gpus_each) for most, it in zip(room, shares, strict=True)]
        if sum(room) < count:
            raise UsageError(
                f"{request.definition} has {count} ranks, and this allocation has GPUs for "
                f"{sum(room)}, at {gpus_each} for each task.",
                "Ask for less, or leave the allocation.",
            )
    steps = _memory_steps(request)
    by_memory = [bisect_right(steps, share.memory) if share.memory else count for share in shares]
    # With the last two, VMs may have to shrink.
    for limits in ((tasks, by_memory), (by_memory,), (tasks,)):
        if sum(fitting := [min(each) for each in zip(room, *limits, strict=False)]) >= count:
            return spread(count, fitting)
    return spread(count, room)


def first_hosts(request: Request, shares: Mapping[str, Share], job_id: str) -> dict[str, Share]:
    """Keep as many of a job's hosts as -N asks for."""
    nodes = value_of(parse_options(request.scheduler_args), "nodes")
    least, _, most = (nodes or str(len(shares))).partition("-")
    is_range = (least + most).isdecimal() and 0 < int(least or 0) <= int(most or least)
    if not is_range or int(least) > len(shares):
        raise UsageError(f"-N {nodes} does not fit job {job_id}, of {len(shares)} hosts.")
    return dict(list(shares.items())[: int(most or least)])


def place(request: Request, shares: Mapping[str, Share], hosts: Packing) -> Placement:
    """Give each rank its size on its host. Each host's node agent chooses the cores."""
    templates, slots = request.templates(), dict[int, Slot]()
    ranks_on: list[list[int]] = [[] for _ in shares]
    for rank, index in enumerate(hosts):
        ranks_on[index].append(rank)
    for (host, share), ranks in zip(shares.items(), ranks_on, strict=True):
        here = [templates[rank] for rank in ranks]
        sizes = _sizes(request, here, host, share.memory)
        for rank, it in zip(ranks, here, strict=True):
            slots[rank] = Slot(it.name, host, request.cpus_of(it), sizes[it], ())
        if whole := next((template for template in here if template.full_node), None):
            if len(here) > 1:
                raise UsageError(f"{whole.name} has `full-node`, and {host} has {len(here)} ranks.")
            memory = max(sizes[whole], share.memory - whole.overhead - HOST_OVERHEAD)
            slots[ranks[0]] = Slot(whole.name, host, min(len(share.cpus), MAX_CPUS), memory, ())
    return Placement((slots[rank] for rank in range(len(templates))), shares)


def _sizes(
    request: Request, here: Sequence[Template], host: str, limit: int
) -> dict[Template, int]:
    """The memory of each template on one host. A size that the user has not chosen may shrink."""
    sizes = {template: request.memory(template) for template in set(here)}
    wanted, overheads = sum(map(sizes.__getitem__, here)), sum(t.overhead for t in here)
    room = limit - overheads - HOST_OVERHEAD
    if not limit or not wanted or wanted <= room:
        return sizes
    if request.memory_per_cpu is None:
        shrunk = {template: size * room // wanted // 8 * 8 for template, size in sizes.items()}
        if all(size >= template.least_memory for template, size in shrunk.items()):
            return shrunk
    raise UsageError(
        f"the {len(here)} VMs on {host} need {format_size(wanted + overheads + HOST_OVERHEAD)} of "
        f"memory, overheads included, and the job has {format_size(limit)} there.",
        "Ask Slurm for more, or for fewer or smaller VMs.",
    )
