"""A job's own etcd, on its first host. Its clients need the cluster's certificate."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...config.settings import Settings
from ...model.errors import VclustError
from ...system.certificates import AUTHORITY, MEMBER
from ...system.debug_log import ignored
from ...system.directories import make_directory
from ...system.files import entries
from .private import find_etcd
from .process import run_etcd

_LISTENING = "0A"


@contextmanager
def job_server(settings: Settings, parent: Path, job_dir: Path) -> Iterator[Callable[[], int]]:
    """Yield a function that waits until it is ready, and returns its port."""
    options = [
        "--listen-client-urls=https://0.0.0.0:0",
        "--advertise-client-urls=https://localhost:0",
        f"--cert-file={job_dir / MEMBER}",
        f"--key-file={job_dir / MEMBER}",
        f"--trusted-ca-file={job_dir / AUTHORITY}",
        "--client-cert-auth",
    ]
    # Its data ends with the job, so it needs no time to save any.
    with run_etcd(find_etcd(settings), make_directory(parent / "etcd"), options, grace=0) as server:

        def port() -> int:
            server.await_ready()
            return _port_of(server.pid)

        yield port


def _port_of(pid: int) -> int:
    """The kernel chose it, so that no other process can have taken it first."""
    held = set()
    for link in entries(Path(f"/proc/{pid}/fd")):
        with ignored(OSError):
            held.add(os.readlink(link))
    for table in filter(Path.exists, (Path("/proc/net/tcp6"), Path("/proc/net/tcp"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == _LISTENING and f"socket:[{fields[9]}]" in held:
                return int(fields[1].rpartition(":")[2], 16)
    raise VclustError(
        "the job's etcd listens on no port.", "If VCLUST_ETCD is a script, it must exec."
    )
