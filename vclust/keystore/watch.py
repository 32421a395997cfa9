"""Following changes, through failovers, new tokens and compaction."""

import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .client import Client
from .operations import Entry, get, grpc, rpc, span

# A frozen member says nothing, just as an idle one does, so no stream is trusted for longer.
_STREAM_SECONDS = 10


class Change(NamedTuple):
    key: str
    entry: Entry | None  # None: it was deleted
    revision: int


class _Compacted(Exception):
    pass


def watch(
    client: Client,
    key: str,
    revision: int,
    deadline: float | None,
    tree: bool = False,
    known: Collection[str] = (),
) -> Iterator[list[Change]]:
    """Yield the changes after `revision`, in order, until the deadline.

    If that history has been compacted, what differs now is given in its place. `known` names the
    keys that existed at `revision`, so that their deletion is seen even then.
    """
    present = set(known)
    while (left := _STREAM_SECONDS if deadline is None else deadline - time.monotonic()) > 0:
        try:
            for changes in _stream(client, key, tree, revision, min(left, _STREAM_SECONDS)):
                revision = changes[-1].revision
                for change in changes:
                    (present.add if change.entry else present.discard)(change.key)
                yield changes
        except _Compacted:
            reply = client.transact([get(key, tree)])
            now = {entry.key for entry in reply.entries}
            written = [Change(e.key, e, e.revision) for e in reply.entries if e.revision > revision]
            changes = sorted(written, key=lambda change: change.revision)
            changes += [Change(name, None, reply.revision) for name in sorted(present - now)]
            present, revision = now, reply.revision
            if changes:
                yield changes


def _stream(
    client: Client, key: str, tree: bool, revision: int, seconds: float
) -> Iterator[list[Change]]:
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

    client.connection.attempt(rpc.KVStub, check)
    stream = client.connection.attempt(rpc.WatchStub, begin)
    try:
        for reply in stream:
            if reply.compact_revision:
                raise _Compacted
            if reply.canceled:
                return
            events = (event for event in reply.events if event.kv.mod_revision > revision)
            entries = [(Entry.of(event.kv), event.type == event.DELETE) for event in events]
            if entries:
                yield [Change(e.key, None if gone else e, e.revision) for e, gone in entries]
    except grpc.RpcError:
        return
    finally:
        stream.cancel()
