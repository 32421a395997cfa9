"""How a client reaches etcd: a private server's socket, a job's own server, or a site's members."""

import os
from pathlib import Path
from typing import Any, Protocol

from ..config.batch import BatchSettings
from ..model.errors import Unreachable, UsageError
from ..system.certificates import AUTHORITY, MEMBER, MEMBER_NAME
from .operations import grpc
from .server.private import PrivateServer

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.use_local_subchannel_pool", 1),
]
_REMOTE_OPTIONS = [
    *_OPTIONS,
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
]


class Endpoints(Protocol):
    names: tuple[str, ...]

    def open(self, index: int, timeout: float) -> Any:
        """A channel to one member."""

    def release(self) -> None:
        """Its channel has been closed."""


class PrivateEndpoint:
    def __init__(self, server: PrivateServer) -> None:
        self._server = server
        self._directory: int | None = None
        self.names: tuple[str, ...] = (str(server.address),)

    def open(self, index: int, timeout: float) -> Any:
        self._server.wait(timeout)
        self._directory = os.open(self._server.address.parent, os.O_PATH)
        target = f"unix:/proc/self/fd/{self._directory}/{self._server.address.name}"
        return grpc.insecure_channel(target, [*_OPTIONS, ("grpc.default_authority", "localhost")])

    def release(self) -> None:
        if self._directory is not None:
            os.close(self._directory)
            self._directory = None
        self._server.release()


class SiteEndpoints:
    """One channel for one member, since gRPC's own list of addresses sticks on a frozen one."""

    def __init__(self, settings: BatchSettings) -> None:
        self.names = settings.endpoints
        self._tls = None
        if settings.tls:
            files = (settings.ca_cert, settings.client_key, settings.client_cert)
            self._tls = grpc.ssl_channel_credentials(*map(_read_pem, files))

    def open(self, index: int, timeout: float) -> Any:
        target = f"dns:///{self.names[index]}"
        if self._tls:
            return grpc.secure_channel(target, self._tls, _REMOTE_OPTIONS)
        return grpc.insecure_channel(target, _REMOTE_OPTIONS)

    def release(self) -> None:
        pass


class JobEndpoint:
    def __init__(self, address: str, port: int, job_dir: Path) -> None:
        self.names: tuple[str, ...] = (
            f"[{address}]:{port}" if ":" in address else f"{address}:{port}",
        )
        try:
            authority, member = ((job_dir / name).read_bytes() for name in (AUTHORITY, MEMBER))
        except FileNotFoundError:
            raise Unreachable("the job's etcd has ended with its cluster.") from None
        self._tls = grpc.ssl_channel_credentials(authority, member, member)

    def open(self, index: int, timeout: float) -> Any:
        options = [*_REMOTE_OPTIONS, ("grpc.ssl_target_name_override", MEMBER_NAME)]
        return grpc.secure_channel(f"dns:///{self.names[0]}", self._tls, options)

    def release(self) -> None:
        pass


def _read_pem(path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}, named in batch.yaml: {error.strerror}.") from None
    if b"-----BEGIN " not in text:
        raise UsageError(f"{path}, named in batch.yaml, is not a PEM file.")
    return text
