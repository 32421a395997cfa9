"""Values under one prefix. An empty value is a value; only None means that there is none."""

import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from math import inf

from ..model.errors import UsageError
from . import operations
from .client import Client
from .operations import Condition, Entry, unchanged

MAX_VALUE_SIZE = 1 << 20


class Scope:
    """Reads, writes and follows keys, which are named relative to a prefix."""

    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix

    def get(self, key: str) -> Entry | None:
        reply = self._client.transact([operations.get(self._prefix + key)])
        return self._relative(reply.entries).get(key)

    def starting_with(self, prefix: str) -> list[Entry]:
        reply = self._client.transact([operations.get(self._prefix + prefix, tree=True)])
        return list(self._relative(reply.entries).values())

    def put(
        self, key: str, value: bytes, ttl: int | None = None, if_revision: int | None = None
    ) -> int:
        """Write a key. Return the new revision, or 0 if the key is not at `if_revision`.

        An absent key is at 0. etcd raises a `ttl` below about 2 seconds to that.
        """
        if len(value) > MAX_VALUE_SIZE:
            raise UsageError(f"a value of {len(value)} bytes is past the limit of 1 MiB.")
        lease = 0 if ttl is None else self._client.grant(ttl)
        write = operations.put(self._prefix + key, value, lease)
        return self._client.write([write], self._conditions(key, if_revision))

    def delete(self, key: str, is_prefix: bool = False, if_revision: int | None = None) -> bool:
        """Delete a key, or all that begin with it. Return False if it is not at `if_revision`."""
        deletion = operations.delete(self._prefix + key, tree=is_prefix)
        return bool(self._client.write([deletion], self._conditions(key, if_revision)))

    def follow(
        self, key: str, timeout: float | None, tree: bool = False
    ) -> Iterator[dict[str, Entry]]:
        """Yield a key, or with `tree` all that begin with it, now and after each change.

        It goes on until the timeout, through failovers, new tokens and compaction.
        """
        key, deadline = self._prefix + key, time.monotonic() + (inf if timeout is None else timeout)
        while True:
            _, found, revision = self._client.transact([operations.get(key, tree)])
            entries, is_compacted = {entry.key: entry for entry in found}, False
            yield self._relative(found)
            while not is_compacted:
                if (left := deadline - time.monotonic()) <= 0:
                    return
                for reply in self._client.watch(key, tree, revision, left):
                    is_compacted = bool(reply.compact_revision)
                    events = [event for event in reply.events if event.kv.mod_revision > revision]
                    for written_at, together in groupby(events, lambda it: it.kv.mod_revision):
                        for event in together:
                            entry = Entry.of(event.kv)
                            entries[entry.key] = entry
                            if event.type == event.DELETE:
                                del entries[entry.key]
                        revision = written_at
                        yield self._relative(entries.values())

    def _conditions(self, key: str, revision: int | None) -> list[Condition]:
        return [] if revision is None else [unchanged(self._prefix + key, revision)]

    def _relative(self, entries: Iterable[Entry]) -> dict[str, Entry]:
        renamed = (entry._replace(key=entry.key.removeprefix(self._prefix)) for entry in entries)
        return {entry.key: entry for entry in renamed}
