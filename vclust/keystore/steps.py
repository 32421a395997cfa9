"""Root's record of a scheduler's steps: which hosts take part, and the network ids they share.

Every change may be repeated. The ids are freed by the last host to leave, so that none is given
again while a device still has it. What root makes devices from is sealed, so etcd cannot forge it.
"""

import hmac
import random
import time
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from ..model.errors import VclustError
from . import keys
from .operations import Entry, Operation, delete, get, nothing_new, put, unchanged
from .registry import Registry
from .store import ATTEMPTS, Store, back_off
from .values import Identity, Status, decode, encode

_IDS = keys.GLOBAL + "networks/ids/"
_Address = Annotated[str, Meta(pattern=r"\A[0-9a-f.:]{2,45}\Z")]
_Mtu = Annotated[int, Meta(ge=68, le=1 << 16)]
T = TypeVar("T", bound=Struct)


class Arrival(Struct):
    """What a host needs to release its part of a step after a restart."""

    job: Identity | None  # on the step's first host


class Member(Struct):
    """What a host tells the others of its step."""

    index: int
    links: list[tuple[_Address, _Mtu]]  # one for each network


class _Held(Struct):
    ids: list[Annotated[int, Meta(ge=1, lt=1 << 24)]]


class _Seal(Struct):
    seal: str


class _Holder(Struct):
    step: str


class Step:
    """One host's part in one step. `name` is the step's, and the same on each of its hosts."""

    def __init__(self, store: Store, name: str, host: str, sign: Callable[..., str]) -> None:
        self._store = store
        self._sign = sign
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
        own = self._put_sealed(self._members + self._host, member)
        for attempt in range(ATTEMPTS):
            ids = self._draw(ranges, look=attempt > 1)
            writes = [put(_IDS + str(number), encode(_Holder(self._name))) for number in ids]
            absent = [unchanged(key, 0) for key in (self._held, *(_IDS + str(n) for n in ids))]
            first = [own, self._put_sealed(self._held, _Held(ids)), *writes]
            reply = self._store.transact(first, absent, [get(self._held)])
            if reply.succeeded:
                return ids
            for held in reply.entries:
                if self._store.transact([own], [unchanged(held.key, held.revision)]).succeeded:
                    return self._unseal(held, _Held).ids
            back_off(attempt)
        raise VclustError(f"other jobs took the network ids during {ATTEMPTS} attempts.")

    def meet(self, count: int, timeout: float) -> list[Member]:
        """Wait until all hosts have joined, and return what each has said, in their order."""
        deadline = time.monotonic() + timeout
        while True:
            _, entries, revision = self._store.transact([get(self._members, tree=True)])
            if len(entries) >= count:
                members = (self._unseal(entry, Member) for entry in entries)
                return sorted(members, key=lambda member: member.index)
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
            ids = (decode(held.value, _Held) or _Held([])).ids
            frees = [delete(_IDS + str(number)) for number in ids]
            is_last = [nothing_new(self._members, 0), unchanged(held.key, held.revision)]
            self._store.transact([delete(held.key), *frees], is_last)
        self._store.transact([delete(self._arrival)])

    def _put_sealed(self, key: str, record: Struct) -> Operation:
        return put(key, encode(record, _Seal(self._sign("record", key, encode(record).decode()))))

    def _unseal(self, entry: Entry, kind: type[T]) -> T:
        if (record := decode(entry.value, kind)) and (found := decode(entry.value, _Seal)):
            wanted = self._sign("record", entry.key, encode(record).decode())
            if found.seal.isascii() and hmac.compare_digest(found.seal, wanted):
                return record
        raise VclustError(f"root did not write {entry.key!r}, or the hosts' user-secret differs.")

    def _draw(self, ranges: Sequence[range], look: bool) -> list[int]:
        """Pick ids at random, which seldom collides. With `look`, avoid those that are taken."""
        found = self._store.transact([get(_IDS, tree=True)]).entries if look else []
        taken = {it.key for it in found if decode(it.value, _Holder) != _Holder(self._name)}
        ids: list[int] = []
        for pool in ranges:
            start = random.randrange(len(pool))
            turn = (pool[(start + offset) % len(pool)] for offset in range(len(pool)))
            number = next((n for n in turn if _IDS + str(n) not in taken and n not in ids), None)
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
    return {it.key.removeprefix(tree): decode(it.value, Arrival) or Arrival(None) for it in found}
