"""Root's record of a scheduler's steps: which hosts take part, and the network ids they share.

Every change may be repeated. The ids are freed by the last host to leave, so that none is given
again while a device still has it.
"""

import random
import time
from collections.abc import Sequence

from msgspec import Struct

from ..model.errors import VclustError
from . import keys
from .operations import delete, get, nothing_new, put, unchanged
from .registry import Registry
from .store import ATTEMPTS, Store, back_off
from .values import Identity, Status, encode, require

_IDS = keys.GLOBAL + "networks/ids/"


class Arrival(Struct):
    """What a host needs to release its part of a step after a restart."""

    marker: str
    job: Identity | None  # on the step's first host


class Member(Struct):
    """What a host tells the others of its step."""

    index: int
    ranks: tuple[int, int]  # the first, and the one after the last
    links: list[tuple[str, str, int]]  # for each network its interface, address and MTU


class _Held(Struct):
    ids: list[int]


class _Holder(Struct):
    step: str


class Step:
    """One host's part in one step. `name` is the step's, and the same on each of its hosts."""

    def __init__(self, store: Store, name: str, host: str) -> None:
        self._store = store
        self._name = name
        self._host = host
        self._arrival = _arrivals(host) + name
        self._held = f"{keys.GLOBAL}networks/held/{name}"
        self._members = keys.GLOBAL + keys.tree("networks", "members", name)

    def arrive(self, arrival: Arrival) -> None:
        """Note that this host takes part, so that a sweep can find the rest; then enrol the job."""
        self._store.transact([put(self._arrival, encode(arrival))])
        if arrival.job:
            Registry(self._store).enrol(arrival.job)
            Registry(self._store).tidy()

    def join(self, ranges: Sequence[range], member: Member) -> list[int]:
        """Return an id from each range. Whichever host comes first takes them."""
        own = put(self._members + self._host, encode(member))
        for attempt in range(ATTEMPTS):
            ids = self._draw(ranges, look=attempt > 1)
            writes = [put(_IDS + str(number), encode(_Holder(self._name))) for number in ids]
            absent = [unchanged(key, 0) for key in (self._held, *(_IDS + str(n) for n in ids))]
            first = [own, put(self._held, encode(_Held(ids))), *writes]
            reply = self._store.transact(first, absent, [get(self._held)])
            if reply.succeeded:
                return ids
            for held in reply.entries:
                if self._store.transact([own], [unchanged(held.key, held.revision)]).succeeded:
                    return require(held.value, _Held).ids
            back_off(attempt)
        raise VclustError(f"other jobs took the network ids during {ATTEMPTS} attempts.")

    def meet(self, count: int, timeout: float) -> list[Member]:
        """Wait until all hosts have joined, and return what each has said."""
        deadline = time.monotonic() + timeout
        while True:
            _, entries, revision = self._store.transact([get(self._members, tree=True)])
            if len(entries) >= count:
                return [require(entry.value, Member) for entry in entries]
            if (left := deadline - time.monotonic()) <= 0:
                joined = len(entries)
                raise VclustError(f"only {joined} of {count} hosts joined within {timeout:g} s.")
            missing = count - len(entries)
            for reply in self._store.watch(self._members, True, revision, left):
                missing -= sum(event.kv.mod_revision > revision for event in reply.events)
                if missing <= 0:
                    break

    def leave(self, job: Identity | None) -> None:
        if job:
            Registry(self._store).release(job, Status())
        reply = self._store.transact([delete(self._members + self._host), get(self._held)])
        for held in reply.entries:
            frees = [delete(_IDS + str(number)) for number in require(held.value, _Held).ids]
            is_last = [nothing_new(self._members, 0), unchanged(held.key, held.revision)]
            self._store.transact([delete(held.key), *frees], is_last)
        self._store.transact([delete(self._arrival)])

    def _draw(self, ranges: Sequence[range], look: bool) -> list[int]:
        """Pick ids at random, which seldom collides. With `look`, avoid those that are taken."""
        found = self._store.transact([get(_IDS, tree=True)]).entries if look else []
        others = (entry for entry in found if require(entry.value, _Holder).step != self._name)
        taken = {int(entry.key.removeprefix(_IDS)) for entry in others}
        ids: list[int] = []
        for pool in ranges:
            start = random.randrange(len(pool))
            turn = (pool[(start + offset) % len(pool)] for offset in range(len(pool)))
            number = next((n for n in turn if n not in taken and n not in ids), None)
            if number is None:
                raise VclustError(f"all network ids from {pool[0]} to {pool[-1]} are in use.")
            ids.append(number)
        return ids


def _arrivals(host: str) -> str:
    return keys.GLOBAL + keys.tree("steps", host)


def steps_on(store: Store, host: str) -> dict[str, Arrival]:
    """The steps that a host has arrived at and not left, by name."""
    tree = _arrivals(host)
    found = store.transact([get(tree, tree=True)]).entries
    return {entry.key.removeprefix(tree): require(entry.value, Arrival) for entry in found}
