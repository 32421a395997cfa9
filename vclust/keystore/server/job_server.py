"""A job's own etcd, on its first host. Its clients need the cluster's certificate."""

from contextlib import AbstractContextManager
from pathlib import Path

from ...config.settings import Settings
from ...protocol.certificates import AUTHORITY, MEMBER
from ...system.directories import make_directory
from .private import find_etcd
from .process import Server, run_etcd


def job_server(
    settings: Settings, parent: Path, job_dir: Path, port: int
) -> AbstractContextManager[Server]:
    options = [
        f"--listen-client-urls=https://0.0.0.0:{port}",
        "--advertise-client-urls=https://localhost:0",
        f"--cert-file={job_dir / MEMBER}",
        f"--key-file={job_dir / MEMBER}",
        f"--trusted-ca-file={job_dir / AUTHORITY}",
        "--client-cert-auth",
    ]
    program, directory = find_etcd(settings), make_directory(parent / "etcd")
    # Its data ends with the job, so it needs no time to save any.
    return run_etcd(program, directory, options, grace=0, boot_timeout=settings.boot_timeout)
