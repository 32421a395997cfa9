"""Calls to etcd under one deadline, through failed members and expired credentials."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from ..model.errors import Denied, Unreachable, VclustError
from ..model.text import printable
from .auth.credentials import Login
from .endpoints import Endpoints
from .keys import ROOT
from .operations import grpc, rpc

# How long a member may stay silent before the next is tried. It doubles with each round.
_MEMBER_SECONDS = 2
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")
WRONG_PASSWORD = "authentication failed"
_DENIALS = ("permission denied", "user name is empty", WRONG_PASSWORD)
_REFUSED = "refused:"
# With TLS 1.3, a server refuses a client after the handshake, which gRPC takes for bad data.
_BAD_TLS = (
    "tsi_data_corrupted",
    "certificate",
    "wrong_version_number",
    "hostname verification",
    "peer name",
)
_Code = grpc.StatusCode
_TRANSIENT = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.INTERNAL)


class Credentials(Protocol):
    def login(self, rejected: bool) -> Login:
        """With `rejected`, etcd has refused the last one."""


class Refused(VclustError):
    """etcd answered with an error that is about the request."""


class Connection:
    """For one thread at a time, except `interrupt`."""

    def __init__(
        self, endpoints: Endpoints, timeout: float, credentials: Credentials | None = None
    ) -> None:
        self._endpoints = endpoints
        self._credentials = credentials
        self._index = random.randrange(len(endpoints.names))
        self._channel: Any = None
        self._stubs: dict[Any, Any] = {}
        self._token: str | None = None
        self._interrupted = threading.Event()
        self.timeout = timeout
        self.unanswered = 0  # requests that may have been carried out, or may be yet

    @property
    def endpoint(self) -> str:
        return self._endpoints.names[self._index]

    @property
    def has_token(self) -> bool:
        return bool(self._token)

    def call(self, stub: Any, method: str, request: Any) -> Any:
        return self.attempt(stub, lambda s, **options: getattr(s, method)(request, **options))

    def probe(self) -> bool:
        """A read that only a member with a leader answers. False if it answers with a refusal."""
        try:
            self.call(rpc.KVStub, "Range", rpc.RangeRequest(key=ROOT.encode()))
        except Denied as error:
            if _REFUSED not in str(error):  # then it never got as far as etcd
                raise
            return False
        return True

    def attempt(self, stub: Any, send: Callable[..., Any]) -> Any:
        """`send` gets the stub, `timeout` and `metadata`. It may be called several times."""
        deadline, members = time.monotonic() + self.timeout, len(self._endpoints.names)
        faults: dict[str, str] = {}
        failures, rejected, rechecked = 0, False, False
        while not self._interrupted.is_set():
            left = deadline - time.monotonic()
            seconds = (
                min(left, _MEMBER_SECONDS << min(failures // members, 4)) if members > 1 else left
            )
            try:
                self._channel = self._channel or self._endpoints.open(self._index, left)
                if self._credentials and self._token is None:
                    begun = time.monotonic()
                    login = self._credentials.login(rejected)
                    deadline += time.monotonic() - begun  # that has its own
                    self._token = self._authenticate(login, seconds)
                return send(self._stub(stub), timeout=seconds, metadata=self._metadata())
            except ValueError:  # gRPC's word for a closed channel
                if self._interrupted.is_set():
                    break
                raise
            except grpc.RpcError as error:
                code, detail = error.code(), printable((error.details() or "")[-300:])
            if WRONG_PASSWORD in detail and not rejected:
                rejected = True
            elif any(sign in detail for sign in _STALE_TOKEN):
                self._token, faults[self.endpoint] = None, detail
            elif self._token == "" and not rechecked and any(sign in detail for sign in _DENIALS):
                self._token, rechecked = None, True  # authentication may have been turned on since
            elif any(sign in detail for sign in _DENIALS):
                raise self._denial(detail)
            elif code in _TRANSIENT or (code == _Code.UNKNOWN and _is_transient(detail)):
                self.unanswered += 1
                failures += 1
                faults[self.endpoint] = "no answer" if code == _Code.DEADLINE_EXCEEDED else detail
                self._move_on(faults, failures, deadline)
            else:
                raise Refused(f"etcd at {self.endpoint} refused a request: {detail}.")
            if time.monotonic() >= deadline:
                break
        listing = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
        raise Unreachable(
            f"cannot reach etcd within {self.timeout:g} s{':' if faults else '.'}{listing}"
        )

    def interrupt(self) -> None:
        """Make the present call, and every later one, fail soon."""
        self._interrupted.set()
        if channel := self._channel:
            channel.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel, self._stubs = None, {}
        self._endpoints.release()

    def _stub(self, kind: Any) -> Any:
        if kind not in self._stubs:
            self._stubs[kind] = kind(self._channel)
        return self._stubs[kind]

    def _metadata(self) -> list[tuple[str, str]]:
        # A member that is cut off from the others then refuses, where it would wait.
        return [("hasleader", "true"), *([("token", self._token)] if self._token else [])]

    def _authenticate(self, login: Login, seconds: float) -> str:
        request = rpc.AuthenticateRequest(name=login.user, password=login.password)
        try:
            return str(self._stub(rpc.AuthStub).Authenticate(request, timeout=seconds).token)
        except grpc.RpcError as error:
            if "authentication is not enabled" in (error.details() or ""):
                return ""
            raise

    def _denial(self, detail: str) -> Denied:
        advice = ""
        if "user name is empty" in detail and not self._credentials:
            advice = " It wants authentication: set etcd-auth-type in batch.yaml."
        return Denied(
            f"etcd at {self.endpoint} {_REFUSED} {detail.removeprefix('etcdserver: ')}.{advice}"
        )

    def _move_on(self, faults: dict[str, str], failures: int, deadline: float) -> None:
        members = len(self._endpoints.names)
        self.close()
        self._index = (self._index + 1) % members
        if failures % members:
            return
        if all(any(sign in fault.lower() for sign in _BAD_TLS) for fault in faults.values()):
            raise Denied(
                f"no TLS connection to etcd at {self.endpoint}: {faults[self.endpoint]}.",
                "Check etcd-protocol and the certificates in batch.yaml.",
            )
        pause = random.uniform(0, min(1, 0.02 * 2 ** min(failures // members, 8)))
        self._interrupted.wait(min(pause, deadline - time.monotonic()))


def _is_transient(detail: str) -> bool:
    signs = ("context ", "leader", "timed out", "stopped", "raft ", "Stream removed", "too many")
    return any(sign in detail for sign in signs)
