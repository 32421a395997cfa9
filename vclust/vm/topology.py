"""The sockets, cores, threads and NUMA nodes that a guest sees, and how they follow from a host's.

A checkpoint stores a `Topology`, so fields are only ever added, with defaults.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from math import gcd
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

_HUGE_PAGE = 2  # MiB
_LEAST_NODE = 32  # MiB
_MOST_APIC_IDS = 255  # more would take an IOMMU in the guest


class Place(NamedTuple):
    """Where on the host one virtual CPU runs: on a whole core, or on one of its threads."""

    node: int  # the nearest whose memory the VM may use
    socket: int
    core: int
    cpus: tuple[int, ...]


class Cpu(NamedTuple):
    """A virtual CPU, by the guest's numbers."""

    socket: int
    core: int
    thread: int


class Socket(Struct, frozen=True):
    threads: tuple[int, ...]  # of each of its cores
    node: int = 0


class MemoryNode(Struct, frozen=True):
    size: int  # MiB
    distances: tuple[int, ...]  # to each of the guest's nodes
    host_node: int | None = None  # where its memory goes. Each host chooses anew


class Topology(Struct, frozen=True):
    sockets: tuple[Socket, ...]
    nodes: tuple[MemoryNode, ...] = ()  # none for a guest with one
    cpu_options: str = ""  # without which its CPU model would hide threads

    @property
    def cpus(self) -> list[Cpu]:
        return [
            Cpu(number, core, thread)
            for number, socket in enumerate(self.sockets)
            for core, count in enumerate(socket.threads)
            for thread in range(count)
        ]

    @property
    def most_cores(self) -> int:
        return max(len(socket.threads) for socket in self.sockets)

    @property
    def most_threads(self) -> int:
        return max(max(socket.threads) for socket in self.sockets)

    @property
    def last_possible(self) -> Cpu:
        """QEMU has room for equal sockets of equal cores, whether or not those CPUs are there."""
        return Cpu(len(self.sockets) - 1, self.most_cores - 1, self.most_threads - 1)

    def for_emulation(self) -> "Topology":
        """An emulated CPU gets no interrupts if an address below its own is unused."""
        cpus = self.cpus
        has_gaps = self.apic_id(cpus[-1]) >= len(cpus)
        return replace(self, sockets=_without_gaps(self.sockets)) if has_gaps else self

    def apic_id(self, cpu: Cpu) -> int:
        """A CPU's address, which leaves room for a power of two of threads and of cores."""
        cores, threads = (1 << (it - 1).bit_length() for it in (self.most_cores, self.most_threads))
        return (cpu.socket * cores + cpu.core) * threads + cpu.thread


class HostMemory(NamedTuple):
    """The host's nodes, by their numbers."""

    sizes: Mapping[int, int]  # MiB, of those that have memory that may be used
    distances: Mapping[int, Mapping[int, int]]


def mirrored(places: Sequence[Place], memory: int, host: HostMemory) -> Topology:
    """The topology of a guest with `memory` MiB, and a CPU in each of the sorted places.

    A socket with several nodes becomes several sockets, since QEMU gives each socket one cache.
    """
    counts = Counter(place.node for place in places)
    nodes = _memory_nodes(counts, memory, host)
    numbers = {node: number if nodes else 0 for number, node in enumerate(counts)}
    sockets = tuple(
        Socket(_run_lengths(place.core for place in group), numbers[node])
        for (node, _), group in groupby(places, key=lambda place: (place.node, place.socket))
    )
    exact = Topology(sockets, nodes)
    if exact.apic_id(exact.last_possible) < _MOST_APIC_IDS:
        return exact
    return Topology(_without_gaps(sockets), nodes)


def _run_lengths(values: Iterable[Hashable]) -> tuple[int, ...]:
    return tuple(len(list(run)) for _, run in groupby(values))


def _without_gaps(sockets: Sequence[Socket]) -> tuple[Socket, ...]:
    """Split cores and sockets until all are equal, and of sizes that are powers of two."""
    threads = gcd(256, *(count for socket in sockets for count in socket.threads))
    cores = gcd(256, *(sum(socket.threads) // threads for socket in sockets))
    return tuple(
        Socket((threads,) * cores, socket.node)
        for socket in sockets
        for _ in range(sum(socket.threads) // threads // cores)
    )


def _memory_nodes(counts: Mapping[int, int], size: int, host: HostMemory) -> tuple[MemoryNode, ...]:
    """Share the memory by the number of CPUs, or by the nodes' sizes if one has too little."""
    if len(counts) < 2:
        return ()
    shares, room = _shared(size, [*counts.values()]), [host.sizes[node] for node in counts]
    if any(share > most for share, most in zip(shares, room, strict=True)):
        shares = _shared(size, room)
    if min(shares) < _LEAST_NODE:
        return ()
    return tuple(
        MemoryNode(share, tuple(host.distances[node][other] for other in counts), node)
        for node, share in zip(counts, shares, strict=True)
    )


def _shared(size: int, weights: Sequence[int]) -> list[int]:
    """Parts that each begin at a huge page's border."""
    parts = [size * it // sum(weights) // _HUGE_PAGE * _HUGE_PAGE for it in weights[:-1]]
    return [*parts, size - sum(parts)]


def host_nodes(topology: Topology, places: Sequence[Place]) -> list[int]:
    """For each of a guest's nodes, the host's that has the most of its CPUs."""
    found = [Counter[int]() for _ in topology.nodes]
    for cpu, place in zip(topology.cpus if found else (), places, strict=False):
        found[topology.sockets[cpu.socket].node][place.node] += 1
    return [counts.most_common(1)[0][0] for counts in found]
