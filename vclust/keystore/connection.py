"""Calls to etcd under one deadline, through failed members and expired credentials."""

import random
import re
import socket
import time
from collections.abc import Callable
from enum import Enum
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ..config.site import SiteSettings
from ..model.errors import Denied, UsageError, os_errors_as
from ..model.text import printable
from .faults import EtcdAway, EtcdFull, Refused, Rejected
from .operations import grpc, rpc

CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.use_local_subchannel_pool", 1),
)
_Code = grpc.StatusCode
_TRANSIENT = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.INTERNAL)

# Gives a user's name and password in etcd. It is told whether etcd has rejected the last ones.
Login = Callable[[bool], tuple[str, str]]


class Fault(Enum):
    """A kind of error, with a pattern for the words that etcd or gRPC report it in."""

    WRONG_PASSWORD = "authentication failed"
    OLD_TOKEN = "invalid auth token|revision of auth store is old"
    NO_USER = "user name is empty"
    DENIAL = "permission denied|user name is empty|authentication failed"
    NO_AUTHENTICATION = "authentication is not enabled"
    NOT_FOUND = "not found"
    EXISTS = "already exists"
    FULL = "database space exceeded"
    PASSING = "context |leader|timed out|stopped|raft |Stream removed|too many"
    # With TLS 1.3, a server refuses a client after the handshake, which gRPC takes for bad data.
    BAD_TLS = (
        "(?i)tsi_data_corrupted|certificate|wrong_version_number|hostname verification|peer name"
    )

    def is_in(self, detail: str) -> bool:
        return bool(re.search(self.value, detail))


class Members:
    """Opens a channel to one member, since gRPC's own list of addresses sticks on a frozen one."""

    certified_as = ""  # the name in the members' certificates, if not their own

    def __init__(self, names: tuple[str, ...], tls: Any = None, has_login: bool = False) -> None:
        self.names = names
        self._tls = tls
        self._has_login = has_login

    def open(self, index: int, timeout: float) -> Any:
        """Look the member's name up here, since gRPC's own resolver does not ask NSS."""
        name = self.names[index]
        host, _, port = name.rpartition(":")
        answers = socket.getaddrinfo(host.strip("[]").encode(), port, type=socket.SOCK_STREAM)
        found = [ip_address(answer[4][0]) for answer in answers]
        listed = (f"[{it}]:{port}" if it.version == 6 else f"[::ffff:{it}]:{port}" for it in found)
        target = "ipv6:" + ",".join(listed)
        options = (*CHANNEL_OPTIONS, ("grpc.default_authority", self.certified_as or name))
        if self._tls:
            return grpc.secure_channel(target, self._tls, options)
        if self._has_login and not all(address.is_loopback for address in found):
            raise UsageError(
                f"etcd at {name} has no TLS in vclust's settings, "
                "so passwords would cross the network.",
                "As root, name the CA of etcd's certificate: vclust admin init --etcd-ca-cert FILE",
            )
        return grpc.insecure_channel(target, options)


def site_members(site: SiteSettings) -> Members:
    pems = map(_read_pem, (site.ca_cert, site.client_key, site.client_cert))
    tls = grpc.ssl_channel_credentials(*pems) if site.tls else None
    return Members(site.endpoints, tls, has_login=site.auth_type != "none")


def _read_pem(path: str | None) -> bytes | None:
    if path is None:
        return None
    with os_errors_as(UsageError, f"cannot read {path}, named in batch.yaml"):
        text = Path(path).read_bytes()
    if b"-----BEGIN " not in text:
        raise UsageError(f"{path}, named in batch.yaml, is not a PEM file.")
    return text


class Connection:
    """A connection to etcd, for one thread at a time."""

    def __init__(self, members: Members, timeout: float, login: Login | None = None) -> None:
        self._members = members
        self._login = login
        self._index = random.randrange(len(members.names))
        self._channel: Any = None
        self._stub = cache(lambda kind: kind(self._channel))
        self.token: str | None = None  # empty if etcd wants none
        self.timeout = timeout
        self.member_timeout = 2.0  # then the next member is tried; it doubles with each round
        self.last_fault = ""  # in etcd's or gRPC's words

    @property
    def endpoint(self) -> str:
        return self._members.names[self._index]

    def call(self, stub: Any, method: str, request: Any) -> Any:
        return self.attempt(stub, lambda s, **options: getattr(s, method)(request, **options))

    def attempt(self, stub: Any, send: Callable[..., Any]) -> Any:
        """Call `send` with the stub, `timeout` and `metadata`, as often as it takes."""
        deadline, members = time.monotonic() + self.timeout, len(self._members.names)
        faults: dict[str, str] = {}
        failures, rejected, rechecked = 0, False, False
        while (left := deadline - time.monotonic()) > 0:
            seconds = self.member_timeout * 2 ** min(failures // members, 4)
            seconds = min(seconds, left) if members > 1 else left
            try:
                self._channel = self._channel or self._members.open(self._index, left)
                if self._login and self.token is None:
                    begun = time.monotonic()
                    name, password = self._login(rejected)
                    deadline += time.monotonic() - begun  # that has its own
                    self.token = self._authenticate(name, password, seconds)
                return send(self._stub(stub), timeout=seconds, metadata=self._metadata())
            except socket.gaierror as error:
                code, detail = _Code.UNAVAILABLE, f"cannot look its name up ({error.strerror})"
            except grpc.RpcError as error:
                code, detail = error.code(), printable((error.details() or "")[-300:])
            self.last_fault = "no answer" if code == _Code.DEADLINE_EXCEEDED else detail
            if Fault.WRONG_PASSWORD.is_in(detail) and not rejected:
                rejected = True
            elif Fault.OLD_TOKEN.is_in(detail):
                self.token, faults[self.endpoint] = None, detail
            elif self.token == "" and not rechecked and Fault.DENIAL.is_in(detail):
                self.token, rechecked = None, True  # authentication may have been turned on since
            elif Fault.DENIAL.is_in(detail):
                raise self._rejection(detail)
            elif Fault.FULL.is_in(detail):
                raise EtcdFull(f"etcd at {self.endpoint} is full.")
            elif code in _TRANSIENT or (code == _Code.UNKNOWN and Fault.PASSING.is_in(detail)):
                failures += 1
                faults[self.endpoint] = self.last_fault
                self._move_on(faults, failures, deadline)
            else:
                raise Refused(f"etcd at {self.endpoint} refused a request: {detail}.")
        listing = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
        listing = f":{listing}" if faults else "."
        raise EtcdAway(f"cannot reach etcd within {self.timeout:g} s{listing}")

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
        self._stub.cache_clear()

    def _metadata(self) -> list[tuple[str, str]]:
        # A member that is cut off from the others then refuses, where it would wait.
        return [("hasleader", "true"), *([("token", self.token)] if self.token else [])]

    def _authenticate(self, name: str, password: str, seconds: float) -> str:
        request = rpc.AuthenticateRequest(name=name, password=password)
        try:
            return str(self._stub(rpc.AuthStub).Authenticate(request, timeout=seconds).token)
        except grpc.RpcError as error:
            if Fault.NO_AUTHENTICATION.is_in(error.details() or ""):
                return ""
            raise

    def _rejection(self, detail: str) -> Rejected:
        message = f"etcd at {self.endpoint} refused: {detail.removeprefix('etcdserver: ')}."
        if Fault.NO_USER.is_in(detail) and not self._login:
            return Rejected(message, "It wants authentication: set etcd-auth-type in batch.yaml.")
        return Rejected(message)

    def _move_on(self, faults: dict[str, str], failures: int, deadline: float) -> None:
        members = len(self._members.names)
        self.close()
        self._index = (self._index + 1) % members
        if failures % members:
            return
        if all(map(Fault.BAD_TLS.is_in, faults.values())):
            raise Denied(
                f"no TLS connection to etcd at {self.endpoint}: {faults[self.endpoint]}.",
                "Check etcd-protocol and the certificates in batch.yaml.",
            )
        pause = random.uniform(0, min(1, 0.02 * 2 ** min(failures // members, 8)))
        time.sleep(max(0, min(pause, deadline - time.monotonic())))
