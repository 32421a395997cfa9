"""Root's record of a scheduler's steps: which hosts take part, and the network ids they share.

Every change may be repeated. The ids are freed by the last host to leave, so that none is given
again while a device still has it.
"""

import random
from collections.abc import Sequence
from typing import Any

from ..model.errors import VclustError
from . import keys
from .client import Client
from .operations import delete, get, nothing_new, put, unchanged
from .records import decode, encode
from .retries import ATTEMPTS, back_off
from .scope import Scope

_IDS = keys.GLOBAL + "networks/ids/"


class Step:
    """One host's part in one step. `name` is the step's, and the same on each of its hosts."""

    def __init__(self, client: Client, name: str, host: str) -> None:
        self._client = client
        self._name = name
        self._host = host
        self._presence = _presences(host) + name
        self._held = f"{keys.GLOBAL}networks/held/{name}"
        self._members = keys.GLOBAL + keys.tree("networks", "members", name)

    def arrive(self, notes: dict[str, Any]) -> None:
        """First of all, so that this host can find the rest again after a restart."""
        self._client.transact([put(self._presence, encode(**notes))])

    def join(self, ranges: Sequence[range], member: dict[str, Any]) -> list[int]:
        """Return an id from each range. Whichever host comes first takes them."""
        own = put(self._members + self._host, encode(**member))
        for attempt in range(ATTEMPTS):
            ids = self._draw(ranges, look=attempt > 1)
            writes = [put(_IDS + str(number), encode(step=self._name)) for number in ids]
            absent = [unchanged(key, 0) for key in (self._held, *(_IDS + str(n) for n in ids))]
            first = [own, put(self._held, encode(ids=ids)), *writes]
            reply = self._client.transact(first, absent, [get(self._held)])
            if reply.succeeded:
                return ids
            for held in reply.entries:
                if self._client.transact([own], [unchanged(held.key, held.revision)]).succeeded:
                    return list(decode(held.value)["ids"])
            back_off(attempt)
        raise VclustError(f"other jobs took the network ids during {ATTEMPTS} attempts.")

    def meet(self, count: int, timeout: float) -> list[dict[str, Any]]:
        """What each host has said on joining, once all have."""
        entries = {}
        for entries in Scope(self._client, self._members).follow("", timeout, tree=True):
            if len(entries) >= count:
                return [decode(entry.value) for entry in entries.values()]
        raise VclustError(f"only {len(entries)} of {count} hosts joined within {timeout:g} s.")

    def leave(self) -> None:
        reply = self._client.transact([delete(self._members + self._host), get(self._held)])
        for held in reply.entries:
            frees = [delete(_IDS + str(number)) for number in decode(held.value)["ids"]]
            is_last = [nothing_new(self._members, 0), unchanged(held.key, held.revision)]
            self._client.transact([delete(held.key), *frees], is_last)
        self._client.transact([delete(self._presence)])

    def _draw(self, ranges: Sequence[range], look: bool) -> list[int]:
        """At random, which seldom collides. Only after it has does this read what is taken."""
        found = self._client.transact([get(_IDS, tree=True)]).entries if look else []
        taken = {
            int(entry.key.removeprefix(_IDS))
            for entry in found
            if decode(entry.value).get("step") != self._name
        }
        ids: list[int] = []
        for span in ranges:
            start = random.randrange(len(span))
            turn = (span[(start + offset) % len(span)] for offset in range(len(span)))
            number = next((n for n in turn if n not in taken and n not in ids), None)
            if number is None:
                raise VclustError(f"all network ids from {span[0]} to {span[-1]} are in use.")
            ids.append(number)
        return ids


def _presences(host: str) -> str:
    return keys.GLOBAL + keys.tree("steps", host)


def steps_on(client: Client, host: str) -> dict[str, dict[str, Any]]:
    """The notes of each, by its name."""
    found = client.transact([get(_presences(host), tree=True)]).entries
    return {entry.key.removeprefix(_presences(host)): decode(entry.value) for entry in found}
