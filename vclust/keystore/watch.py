"""Follows keys as they change, through failovers, new tokens and compaction."""

import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..system.debug_log import ignored
from .operations import Entry, get, grpc, rpc, span
from .store import Store

# A frozen member says nothing, just as an idle one does, so no stream is trusted for longer.
_STREAM_SECONDS = 10


def follow(store: Store, key: str, tree: bool, timeout: float | None) -> Iterator[list[Entry]]:
    """Yield what is there now, and again after each change of it, until the timeout."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        _, found, revision = store.transact([get(key, tree)])
        entries, is_compacted = {entry.key: entry for entry in found}, False
        yield found
        while not is_compacted:
            if (left := deadline - time.monotonic()) <= 0:
                return
            for reply in _stream(store, key, tree, revision, min(left, _STREAM_SECONDS)):
                is_compacted = bool(reply.compact_revision)
                events = [event for event in reply.events if event.kv.mod_revision > revision]
                for written_at, together in groupby(events, lambda event: event.kv.mod_revision):
                    for event in together:
                        entry = Entry.of(event.kv)
                        entries[entry.key] = entry
                        if event.type == event.DELETE:
                            del entries[entry.key]
                    revision = written_at
                    yield list(entries.values())


def _stream(store: Store, key: str, tree: bool, revision: int, seconds: float) -> Iterator[Any]:
    """Yield the replies of one watch, until it fails or is cancelled."""
    # One earlier than needed: etcd drops a deletion at the compacted revision itself, and says
    # nothing to a watch that starts there.
    create = rpc.WatchCreateRequest(**span(key, tree), start_revision=max(revision, 1))
    probe = rpc.RangeRequest(**span(key, tree), count_only=True)
    metadata: list[tuple[str, str]] = []

    def check(stub: Any, **options: Any) -> None:
        # A watch cannot tell a denial from an old token, nor a frozen member from a quiet one.
        stub.Range(probe, **options)
        metadata[:] = options["metadata"]

    def begin(stub: Any, **_: Any) -> Any:
        return stub.Watch(iter([rpc.WatchRequest(create_request=create)]), seconds, metadata)

    store.connection.attempt(rpc.KVStub, check)
    stream = store.connection.attempt(rpc.WatchStub, begin)
    try:
        with ignored(grpc.RpcError):
            for reply in stream:
                yield reply
                if reply.canceled or reply.compact_revision:
                    return
    finally:
        stream.cancel()
