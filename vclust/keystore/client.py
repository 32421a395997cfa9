"""A user's client of etcd, with writes that happen at most once, and leases that it renews."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..model.errors import VclustError
from ..system.debug_log import debug, ignored
from . import keys
from .connection import Connection, Login, Members
from .endpoints import PrivateEndpoint
from .faults import EtcdAway, Refused
from .operations import Condition, Operation, get, put, rpc, unchanged
from .store import Store

_RECEIPT_SECONDS = 60


class UserConnection(Connection):
    """A connection that logs its faults, and that any thread may interrupt."""

    def __init__(self, members: Members, timeout: float, login: Login | None = None) -> None:
        super().__init__(members, timeout, login)
        self._is_interrupted = False
        self.unanswered = 0  # requests that may have been carried out, or may be yet

    def attempt(self, stub: Any, send: Callable[..., Any]) -> Any:
        self._check()
        try:
            return super().attempt(stub, send)
        except ValueError:  # gRPC's word for a closed channel
            self._check()
            raise

    def interrupt(self) -> None:
        """Make the present call, and every later one, fail soon."""
        self._is_interrupted = True
        if channel := self._channel:
            channel.close()

    def close(self) -> None:
        super().close()
        if isinstance(self._members, PrivateEndpoint):
            self._members.release()

    def _move_on(self, faults: dict[str, str], failures: int, deadline: float) -> None:
        debug("etcd at %s: %s", self.endpoint, self.last_fault)
        self.unanswered += 1
        self._check()
        super()._move_on(faults, failures, deadline)
        self._check()

    def _check(self) -> None:
        if self._is_interrupted:
            raise EtcdAway("the call to etcd was interrupted.")


class Client(Store):
    """A `Store` that keeps a receipt of each write, among that user's private keys."""

    connection: UserConnection

    def __init__(self, connection: UserConnection, user: str) -> None:
        super().__init__(connection)
        self._receipts = keys.private(user) + "receipts/"
        self._receipt = ""
        self._receipt_lease = self._receipt_revision = 0
        self._receipt_expiry = 0.0

    def write(self, operations: Sequence[Operation], only_if: Sequence[Condition] = ()) -> int:
        """Apply a write at most once, however often sent. Return its revision; 0 if refused.

        Each write also moves this client's receipt on, provided that nothing else has. So a second
        copy fails, and learns from the receipt that the first went through. The receipt has a
        lease, and a copy that arrives after that has lapsed fails too.
        """
        if time.monotonic() > self._receipt_expiry:
            self._drop_receipt()
            self._receipt = self._receipts + os.urandom(12).hex()
            self._receipt_lease, self._receipt_revision = self.grant(_RECEIPT_SECONDS), 0
            self._receipt_expiry = time.monotonic() + _RECEIPT_SECONDS / 3
        unanswered, expiry = self.connection.unanswered, self._receipt_expiry
        self._receipt_expiry = 0  # until the outcome is known
        try:
            reply = self.transact(
                [*operations, put(self._receipt, b"", self._receipt_lease)],
                [*only_if, unchanged(self._receipt, self._receipt_revision)],
                [get(self._receipt)],
            )
        except Refused as error:
            if unanswered != self.connection.unanswered:
                raise EtcdAway(f"a write may or may not have reached etcd: {error}") from None
            raise
        found = max((entry.revision for entry in reply.entries), default=0)
        latest = reply.revision if reply.succeeded else found
        applied = latest > self._receipt_revision
        if applied or unanswered == self.connection.unanswered:
            self._receipt_revision, self._receipt_expiry = latest, expiry
        else:  # a copy is still on its way, and its conditions could come true
            self._drop_receipt()
        return latest if applied else 0

    def renew(self, lease: int) -> bool:
        """Renew a lease. Return False if it has lapsed, which etcd reports as a TTL of 0."""

        def send(stub: Any, **options: Any) -> list[Any]:
            return list(stub.LeaseKeepAlive(iter([rpc.LeaseKeepAliveRequest(ID=lease)]), **options))

        return any(reply.TTL > 0 for reply in self.connection.attempt(rpc.LeaseStub, send))

    def revoke(self, lease: int) -> None:
        with ignored(Refused):  # it has lapsed already
            self.connection.call(rpc.LeaseStub, "LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease))

    def close(self) -> None:
        if self._receipt_expiry:  # else the last write failed, and so would this
            self.connection.timeout = 1
            with ignored(VclustError):
                self._drop_receipt()
        self.connection.close()

    def _drop_receipt(self) -> None:
        if self._receipt_lease:
            self.revoke(self._receipt_lease)
        self._receipt_lease, self._receipt_expiry = 0, 0
