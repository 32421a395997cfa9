"""A job's own etcd, on its first host. Its clients need the cluster's certificate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...config.settings import Settings
from ...model.errors import VclustError
from ...protocol.certificates import AUTHORITY, MEMBER
from ...system.debug_log import ignored
from ...system.directories import make_directory
from .private import find_etcd
from .process import run_etcd


@contextmanager
def job_server(settings: Settings, parent: Path, job_dir: Path) -> Iterator[Callable[[], int]]:
    """Run etcd, and yield a function that waits until it is ready, and returns its port."""
    options = [
        "--listen-client-urls=https://0.0.0.0:0",
        "--advertise-client-urls=https://localhost:0",
        f"--cert-file={job_dir / MEMBER}",
        f"--key-file={job_dir / MEMBER}",
        f"--trusted-ca-file={job_dir / AUTHORITY}",
        "--client-cert-auth",
    ]
    program, directory = find_etcd(settings), make_directory(parent / "etcd")
    # Its data ends with the job, so it needs no time to save any.
    with run_etcd(
        program, directory, options, grace=0, boot_timeout=settings.boot_timeout
    ) as server:

        def port() -> int:
            server.await_ready()
            return _port_of(server.pid)

        yield port


def _port_of(pid: int) -> int:
    """Find etcd's port. The kernel has chosen it, so that no other process took it first."""
    import psutil

    with ignored(psutil.Error):
        for connection in psutil.Process(pid).net_connections("tcp"):
            if connection.laddr and connection.status == psutil.CONN_LISTEN:
                return connection.laddr.port
    raise VclustError(
        "the job's etcd listens on no port.", "If VCLUST_ETCD is a script, it must exec."
    )
