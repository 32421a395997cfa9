"""etcd's transactions, leases and compaction: all that root needs of a client."""

from collections.abc import Sequence
from contextlib import suppress

from .connection import Connection, Refused
from .operations import Condition, Entry, Operation, Reply, get, rpc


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

    def grant(self, seconds: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        return int(self.connection.call(rpc.LeaseStub, "LeaseGrant", request).ID)

    def compact(self, revision: int) -> None:
        with suppress(Refused):  # somebody has been quicker
            self.connection.call(rpc.KVStub, "Compact", rpc.CompactionRequest(revision=revision))

    def close(self) -> None:
        self.connection.close()
