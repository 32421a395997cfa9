"""How a client reaches an etcd that vclust has started: a user's private one, or a job's own."""

import os
from pathlib import Path
from typing import Any

from ..protocol.certificates import AUTHORITY, MEMBER, MEMBER_NAME
from .connection import CHANNEL_OPTIONS, Members
from .faults import EtcdAway
from .operations import grpc
from .server.private import PrivateServer


class PrivateEndpoint(Members):
    """A user's private etcd, which runs for as long as a channel to it is open."""

    def __init__(self, server: PrivateServer) -> None:
        super().__init__((str(server.address),))
        self._server = server
        self._directory: int | None = None

    def open(self, index: int, timeout: float) -> Any:
        self._server.wait(timeout)
        self._directory = os.open(self._server.address.parent, os.O_PATH)
        target = f"unix:/proc/self/fd/{self._directory}/{self._server.address.name}"
        return grpc.insecure_channel(
            target, (*CHANNEL_OPTIONS, ("grpc.default_authority", "localhost"))
        )

    def release(self) -> None:
        """Let go of what `open` took, once its channel has been closed."""
        if self._directory is not None:
            os.close(self._directory)
            self._directory = None
        self._server.release()


class JobEndpoint(Members):
    """A job's own etcd, which takes the cluster's certificate."""

    certified_as = MEMBER_NAME

    def __init__(self, address: str, port: int, job_dir: Path) -> None:
        try:
            authority, member = ((job_dir / name).read_bytes() for name in (AUTHORITY, MEMBER))
        except FileNotFoundError:
            raise EtcdAway("the job's etcd has ended with its cluster.") from None
        name = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        super().__init__((name,), grpc.ssl_channel_credentials(authority, member, member))
