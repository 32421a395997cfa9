"""Runs an etcd of one member, for a user or for a job."""

import os
import re
import select
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...model.errors import Cause, VclustError, os_errors_as
from ...system import sockets, spawn
from ...system.files import is_in_memory
from .sparse_log import refuse_fallocate

LEAST_START_SECONDS = 60  # a longer boot timeout gives etcd longer too
STARTING = "notify"  # the socket on which etcd says that it is ready. It goes once etcd has

_GO_TRACEBACK = re.compile(rb"\n(?:goroutine |runtime stack:)")
_PEER = "unix://peer:0"
# Go would take a thread for each core, which a login node's limit on processes counts.
_ENVIRONMENT = {"NOTIFY_SOCKET": f"/proc/self/cwd/{STARTING}", "GOMAXPROCS": "4"}
_OPTIONS = [
    "--data-dir=data",
    f"--listen-peer-urls={_PEER}",
    f"--initial-advertise-peer-urls={_PEER}",
    f"--initial-cluster=default={_PEER}",
    # One member has nobody to wait for in an election. Quicker ticks would keep a slow host busy.
    "--heartbeat-interval=10",
    "--election-timeout=50",
    # Keep the history, and so the disk use and the replay at each start, short.
    "--snapshot-count=500",
    "--max-wals=1",
    "--auto-compaction-mode=revision",
    "--auto-compaction-retention=1000",
    # It maps a tenth more than this. By default that is 10 GB, which `ulimit -v` often denies.
    f"--quota-backend-bytes={512 << 20}",
    "--enable-grpc-gateway=false",
    "--logger=zap",
    "--log-level=error",
]


class ServerExited(VclustError):
    """etcd has exited before it was ready."""

    own_cause = Cause.ETCD


class Server(NamedTuple):
    pid: int
    gone: int  # a descriptor that becomes readable if it exits
    await_ready: Callable[[], None]


@contextmanager
def run_etcd(
    program: str,
    directory: Path,
    options: Sequence[str],
    fds: Sequence[int] = (),
    grace: float = 5,
    boot_timeout: float = 0,
) -> Iterator[Server]:
    log, seconds = directory / "log", max(boot_timeout, LEAST_START_SECONDS)
    with ExitStack() as held:
        for name in (STARTING, "peer:0"):
            held.callback((directory / name).unlink, missing_ok=True)
        notify = held.enter_context(sockets.bind(directory / STARTING, socket.SOCK_DGRAM))
        errors = held.enter_context(log.open("wb"))
        gone, alive = os.pipe()
        held.callback(os.close, gone)
        try:
            etcd = spawn.start(
                [program, *_OPTIONS, *options],
                stderr=errors,
                env=spawn.essential_environment() | _ENVIRONMENT,
                cwd=directory,
                fds=(*fds, alive),
                parent_death=spawn.KILL,
                confine=refuse_fallocate if is_in_memory(directory) else None,
            )
        except OSError as error:
            raise VclustError(f"cannot run {program}: {error.strerror}.") from None
        finally:
            os.close(alive)
        held.callback(spawn.end, etcd, grace)
        held.callback(etcd.terminate)

        def await_ready() -> None:
            ready = select.select([notify.fileno(), gone], [], [], seconds)[0]
            if gone in ready:
                said = spawn.excerpt(_GO_TRACEBACK.split(log.read_bytes())[0], 3)
                _check_space(log)
                raise ServerExited(f"{program} {spawn.describe_exit(etcd.wait())}{said}")
            if not ready:
                raise VclustError(
                    f"{program} was not ready within {seconds:g} s (see --boot-timeout).",
                    cause=Cause.ETCD,
                )
            (directory / STARTING).unlink(missing_ok=True)

        yield Server(etcd.pid, gone, await_ready)


def _check_space(log: Path) -> None:
    """Raise an error if the disk is full, since etcd then cannot say why it has exited."""
    failure = f"etcd cannot write in {log.absolute().parent}"
    with os_errors_as(VclustError, failure), log.open("ab") as probe:
        probe.write(b"\n" * 4096)
