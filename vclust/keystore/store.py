"""etcd's transactions, watches, leases and compaction: all that root needs of a client."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from .connection import Connection
from .faults import Refused
from .operations import Condition, Entry, Operation, Reply, get, grpc, rpc, span

ATTEMPTS = 50  # of a transaction that conflicts with others
# A frozen member says nothing, just as an idle one does, so no watch is trusted for longer.
_WATCH_SECONDS = 10


def back_off(attempt: int) -> None:
    """Pause for a random time that grows, so that writers who collided do not collide again."""
    time.sleep(random.uniform(0, min(0.5, 0.004 * 2 ** min(attempt, 10))))


class Store:
    """A client of etcd, for one thread at a time."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def transact(
        self,
        operations: Sequence[Operation],
        only_if: Sequence[Condition] = (),
        otherwise: Sequence[Operation] = (),
    ) -> Reply:
        """Run a transaction. It may arrive twice, or late, so its writes must bear that."""
        request = rpc.TxnRequest(compare=only_if, success=operations, failure=otherwise)
        reply = self.connection.call(rpc.KVStub, "Txn", request)
        reads = (r.response_range for r in reply.responses if r.HasField("response_range"))
        entries = [Entry.of(pair) for read in reads for pair in read.kvs]
        return Reply(reply.succeeded, entries, reply.header.revision)

    def read(self, *keys: str) -> dict[str, Entry]:
        return {entry.key: entry for entry in self.transact([get(key) for key in keys]).entries}

    def watch(self, key: str, tree: bool, revision: int, seconds: float) -> Iterator[Any]:
        """Yield etcd's reports of changes for a while, or until the watch fails or is cancelled."""
        # One earlier than needed: etcd drops a deletion at the compacted revision itself, and says
        # nothing to a watch that starts there.
        create = rpc.WatchCreateRequest(**span(key, tree), start_revision=max(revision, 1))
        requests = iter([rpc.WatchRequest(create_request=create)])
        seconds = min(seconds, _WATCH_SECONDS)
        # A watch cannot tell a denial from an old token, nor a frozen member from a quiet one.
        probe = rpc.RangeRequest(**span(key, tree), count_only=True)
        self.connection.call(rpc.KVStub, "Range", probe)
        stream = self.connection.attempt(
            rpc.WatchStub, lambda stub, timeout, metadata: stub.Watch(requests, seconds, metadata)
        )
        try:
            with suppress(grpc.RpcError):
                for reply in stream:
                    yield reply
                    if reply.canceled or reply.compact_revision:
                        return
        finally:
            stream.cancel()

    def grant(self, seconds: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        return int(self.connection.call(rpc.LeaseStub, "LeaseGrant", request).ID)

    def compact(self, revision: int) -> None:
        with suppress(Refused):  # somebody has been quicker
            self.connection.call(rpc.KVStub, "Compact", rpc.CompactionRequest(revision=revision))

    def close(self) -> None:
        self.connection.close()
