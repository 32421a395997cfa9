"""Values under one prefix. An empty value is a value; only None means that there is none."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ..model.errors import UsageError, VclustError
from . import operations
from .client import Client
from .operations import Condition, Entry, unchanged
from .retries import ATTEMPTS, back_off
from .watch import Change, watch

MAX_VALUE_SIZE = 1 << 20
_UPDATE_ATTEMPTS = ATTEMPTS


class TimedOut(VclustError):
    pass


class Listing(NamedTuple):
    entries: dict[str, Entry]
    revision: int  # watch from here to miss nothing


class Scope:
    """Keys are relative to the prefix, and `/` separates their parts."""

    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix

    def get(self, key: str) -> Entry | None:
        return self._read(key, tree=False).entries.get(key)

    def listing(self, directory: str = "") -> Listing:
        return self._read(_directory(directory), tree=True)

    def starting_with(self, prefix: str) -> list[Entry]:
        return list(self._read(prefix, tree=True).entries.values())

    def put(
        self, key: str, value: bytes, ttl: int | None = None, if_revision: int | None = None
    ) -> int:
        """Return the new revision, or 0 if the key is not at `if_revision`; an absent one is at 0.

        etcd raises a `ttl` below about 2 seconds to that.
        """
        return self._put(key, value, ttl, self._conditions(key, if_revision))

    def create(self, key: str, value: bytes, ttl: int | None = None) -> bool:
        return self.compare_and_swap(key, 0, value, ttl)

    def compare_and_swap(
        self, key: str, revision: int, value: bytes, ttl: int | None = None
    ) -> bool:
        """Write it only if it was last written at `revision`."""
        return bool(self._put(key, value, ttl, [unchanged(self._prefix + key, revision)]))

    def update(self, key: str, function: Callable[[bytes | None], bytes]) -> bytes:
        """Replace a value by a function of it, atomically. The function may be called again."""
        for attempt in range(_UPDATE_ATTEMPTS):
            old = self.get(key)
            value = function(old.value if old else None)
            if self.compare_and_swap(key, old.revision if old else 0, value):
                return value
            back_off(attempt)
        raise VclustError(f"{self._prefix}{key} changed during each of {_UPDATE_ATTEMPTS} updates.")

    def delete(self, key: str, is_prefix: bool = False, if_revision: int | None = None) -> bool:
        """Return False if the key is not at `if_revision`."""
        deletion = operations.delete(self._prefix + key, tree=is_prefix)
        return bool(self._client.write([deletion], self._conditions(key, if_revision)))

    def delete_tree(self, directory: str = "") -> None:
        self._client.write([operations.delete(self._prefix + _directory(directory), tree=True)])

    def watch(
        self,
        key: str,
        revision: int,
        timeout: float | None,
        tree: bool = False,
        known: Collection[str] | None = None,
    ) -> Iterator[Change]:
        """Each change after `revision`, until the timeout.

        After a compaction, the `known` keys that are gone come as deletions. One key is taken to
        have existed, unless `known` says otherwise.
        """
        key = _directory(key) if tree else key
        known = ([] if tree else [key]) if known is None else known
        for changes in self._changes(key, revision, _deadline(timeout), tree, known):
            yield from changes

    def follow(
        self, key: str, timeout: float | None, tree: bool = False
    ) -> Iterator[dict[str, Entry]]:
        """What is there now, and again after each change, until the timeout."""
        key, deadline = _directory(key) if tree else key, _deadline(timeout)
        entries, revision = self._read(key, tree)
        yield dict(entries)
        for changes in self._changes(key, revision, deadline, tree, list(entries)):
            for index, (name, entry, revision) in enumerate(changes, 1):
                if entry:
                    entries[name] = entry
                else:
                    entries.pop(name, None)
                if index == len(changes) or changes[index].revision != revision:
                    yield dict(entries)

    def wait_for(self, key: str, timeout: float | None) -> Entry:
        for entries in self.follow(key, timeout):
            if key in entries:
                return entries[key]
        raise TimedOut(f"{self._prefix}{key} did not appear within {timeout:g} s.")

    def barrier(self, directory: str, count: int, timeout: float | None) -> list[str]:
        """Wait until it has that many children, and name them."""
        directory, children = _directory(directory), set[str]()
        for entries in self.follow(directory, timeout, tree=True):
            children = {key.removeprefix(directory).partition("/")[0] for key in entries}
            if len(children) >= count:
                return sorted(children)
        raise TimedOut(
            f"{len(children)} of {count} arrived at {self._prefix}{directory} within {timeout:g} s."
        )

    def _conditions(self, key: str, revision: int | None) -> list[Condition]:
        return [] if revision is None else [unchanged(self._prefix + key, revision)]

    def _relative(self, entry: Entry) -> Entry:
        return entry._replace(key=entry.key.removeprefix(self._prefix))

    def _read(self, key: str, tree: bool) -> Listing:
        reply = self._client.transact([operations.get(self._prefix + key, tree)])
        return Listing({e.key: e for e in map(self._relative, reply.entries)}, reply.revision)

    def _put(self, key: str, value: bytes, ttl: int | None, only_if: list[Condition]) -> int:
        if len(value) > MAX_VALUE_SIZE:
            raise UsageError(f"a value of {len(value)} bytes is past the limit of 1 MiB.")
        lease = 0 if ttl is None else self._client.grant(ttl)
        return self._client.write([operations.put(self._prefix + key, value, lease)], only_if)

    def _changes(
        self, key: str, revision: int, deadline: float | None, tree: bool, known: Collection[str]
    ) -> Iterator[list[Change]]:
        whole = [self._prefix + name for name in known]
        for changes in watch(self._client, self._prefix + key, revision, deadline, tree, whole):
            yield [
                Change(name.removeprefix(self._prefix), entry and self._relative(entry), revision)
                for name, entry, revision in changes
            ]


def _directory(key: str) -> str:
    return key.rstrip("/") + "/" if key else ""


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
