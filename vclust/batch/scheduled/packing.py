"""Packs ranks of different sizes onto hosts. The same input always gives the same packing."""

import heapq
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

UNLIMITED = sys.maxsize
_SEARCHED_RANKS = 64  # more ranks are only dealt out, largest first
_SEARCH_STEPS = 3000


class Size(NamedTuple):
    """What ranks take, or what a host has room for."""

    cpus: int
    memory: int  # MiB
    ranks: int = 1

    def plus(self, other: "Size") -> "Size":
        return Size(self.cpus + other.cpus, self.memory + other.memory, self.ranks + other.ranks)

    def fits(self, room: "Size") -> bool:
        return self.cpus <= room.cpus and self.memory <= room.memory and self.ranks <= room.ranks


NOTHING = Size(0, 0, 0)
Packing = list[int]  # each rank's host
_Order = Callable[[Size], tuple[int, ...]]


def total(sizes: Sequence[Size]) -> Size:
    return Size(*map(sum, zip(NOTHING, *sizes, strict=True)))


def loads(sizes: Sequence[Size], packing: Packing, host_count: int) -> list[Size]:
    found = [NOTHING] * host_count
    for (size, host), count in Counter(zip(sizes, packing, strict=True)).items():
        found[host] = found[host].plus(Size(*(count * it for it in size)))
    return found


def holds(sizes: Sequence[Size], packing: Packing, rooms: Sequence[Size]) -> bool:
    return all(map(Size.fits, loads(sizes, packing, len(rooms)), rooms))


def peak(sizes: Sequence[Size], packing: Packing) -> Size:
    """The room with which every host could take any host's ranks."""
    return Size(*map(max, zip(*loads(sizes, packing, max(packing) + 1), strict=True)))


def pack(sizes: Sequence[Size], rooms: Sequence[Size]) -> Packing | None:
    """Spread ranks over hosts of any sizes. It finds each of `plans` that the hosts can hold."""
    if found := _packed(sizes, rooms):
        return found
    for most in dict.fromkeys((UNLIMITED, *(room.ranks for room in rooms))):
        for plan in plans(sizes, len(rooms), most):
            if holds(sizes, plan, rooms):
                return plan
    return None


def plans(sizes: Sequence[Size], host_count: int, most_ranks: int = UNLIMITED) -> list[Packing]:
    """Packings for hosts that are yet to be asked for, all with the same room.

    One spares CPUs, one spares memory, and one lies between.
    """
    unlimited = Size(UNLIMITED, UNLIMITED, most_ranks)
    dealt = [_dealt(sizes, [unlimited] * host_count, order) for order in _orders(sizes)]
    found = []
    for packing, first in zip(dealt, ("", "memory", "cpus"), strict=True):
        if packing and len(sizes) <= _SEARCHED_RANKS:
            if first:
                packing = _tightened(sizes, packing, host_count, unlimited, first)
            for second in ("cpus", "memory"):
                room = peak(sizes, packing)._replace(ranks=most_ranks)
                packing = _tightened(sizes, packing, host_count, room, second)
        if packing:
            found.append(packing)
    return found


def _tightened(
    sizes: Sequence[Size], packing: Packing, host_count: int, room: Size, measure: str
) -> Packing:
    """Pack again and again within `room`, each time with less of that measure."""
    while True:
        room = room._replace(**{measure: getattr(peak(sizes, packing), measure) - 1})
        if not (tighter := _packed(sizes, [room] * host_count)):
            return packing
        packing = tighter


def _packed(sizes: Sequence[Size], rooms: Sequence[Size]) -> Packing | None:
    if not total(sizes).fits(total(rooms)):
        return None
    for order in (orders := _orders(sizes)):
        if found := _dealt(sizes, rooms, order):
            return found
    return _searched(sizes, rooms, orders[0]) if len(sizes) <= _SEARCHED_RANKS else None


def _orders(sizes: Sequence[Size]) -> list[_Order]:
    """Three ways to say which of two sizes is larger: by both measures, by memory, by CPUs."""
    whole = total(sizes)
    return [
        lambda it: (it.cpus * whole.memory + it.memory * whole.cpus, *it),
        lambda it: (it.memory, *it),
        lambda it: it,
    ]


def _dealt(sizes: Sequence[Size], rooms: Sequence[Size], order: _Order) -> Packing | None:
    """Give each rank, largest first, to the least loaded host that has room for it."""
    used, hosts_of = [NOTHING] * len(rooms), dict[Size, list[int]]()
    for size, count in sorted(Counter(sizes).items(), key=lambda it: order(it[0]), reverse=True):
        waiting = sorted((order(load), host) for host, load in enumerate(used))
        chosen = hosts_of[size] = []
        while len(chosen) < count:
            if not waiting:
                return None
            _, host = heapq.heappop(waiting)
            if (load := used[host].plus(size)).fits(rooms[host]):
                used[host] = load
                chosen.append(host)
                heapq.heappush(waiting, (order(load), host))
    return _by_rank(sizes, hosts_of)


def _searched(sizes: Sequence[Size], rooms: Sequence[Size], order: _Order) -> Packing | None:
    """Try every packing, for a limited number of steps."""
    waiting, used = sorted(sizes, key=order, reverse=True), [NOTHING] * len(rooms)
    chosen: list[int] = []
    dead_ends: set[tuple[tuple[Size, Size], ...]] = set()

    def completes() -> bool:
        if len(chosen) == len(waiting):
            return True
        state = tuple(sorted(zip(used, rooms, strict=True)))
        if state in dead_ends:
            return False
        size = waiting[len(chosen)]
        for host in sorted(range(len(rooms)), key=lambda it: order(used[it])):
            if len(dead_ends) * len(rooms) > _SEARCH_STEPS:
                return False
            if (load := (before := used[host]).plus(size)).fits(rooms[host]):
                used[host] = load
                chosen.append(host)
                if completes():
                    return True
                used[chosen.pop()] = before
        dead_ends.add(state)
        return False

    if not completes():
        return None
    groups = groupby(zip(waiting, chosen, strict=True), key=lambda it: it[0])
    return _by_rank(sizes, {size: [host for _, host in group] for size, group in groups})


def _by_rank(sizes: Sequence[Size], hosts_of: dict[Size, list[int]]) -> Packing:
    """Neighbouring ranks of one size stay together, as far as they can."""
    turns: dict[Size, Iterator[int]] = {size: iter(sorted(it)) for size, it in hosts_of.items()}
    return [next(turns[size]) for size in sizes]
