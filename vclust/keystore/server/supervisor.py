"""The process that runs a user's private etcd, and stops it when nobody needs it.

Clients hold it by staying connected to its socket, so a killed client lets go too. Each gets one
line of JSON, whose `error` is null if etcd is ready. To start quickly, this runs without
site-packages, and so without msgspec.
"""

import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...model.errors import VclustError
from ...system.debug_log import ignored
from ...system.files import acquire, locked, remove_tree
from ...system.machine.resources import allow_many_files
from .process import ServerExited, run_etcd

SUPERVISOR_SOCKET = "keeper"  # a running supervisor of release 0.1.0 listens there too
CLIENT_SOCKET = "client:0"  # etcd insists on a port
START_LOCK = "start.lock"
START_SECONDS = 30
_OPTIONS = [f"--{kind}-client-urls=unix://{CLIENT_SOCKET}" for kind in ("listen", "advertise")]


@contextmanager
def _server(program: str, lock: int, seconds: float) -> Iterator[int]:
    """Run etcd, and yield a descriptor that becomes readable if etcd exits."""
    try:
        with run_etcd(program, Path(), _OPTIONS, [lock], boot_timeout=seconds) as server:
            server.await_ready()
            yield server.gone
    finally:
        Path(CLIENT_SOCKET).unlink(missing_ok=True)


def _serve(
    listener: socket.socket, error: str | None, idle: float, gone: int | None = None
) -> None:
    poll = select.poll()
    for fd in (listener.fileno(), *([] if gone is None else [gone])):
        poll.register(fd, select.POLLIN)
    holders: dict[int, socket.socket] = {}
    while events := poll.poll(None if holders else 1000 * min(idle, 86400)):
        for fd, _ in events:
            if fd in holders:
                poll.unregister(fd)
                holders.pop(fd).close()
            elif fd == gone:
                return
            else:
                holder = listener.accept()[0]
                with ignored(OSError):
                    holder.sendall(json.dumps({"error": error}).encode() + b"\n")
                holders[holder.fileno()] = holder
                poll.register(holder, select.POLLIN)


def _supervise(listener: socket.socket, program: str, idle: float, seconds: float) -> None:
    # etcd inherits this lock, so a successor waits until the data is really free. It also tells
    # systemd's cleaner of /tmp to leave the directory alone.
    lock = os.open(".", os.O_RDONLY)
    if not acquire(lock, seconds):
        raise VclustError(f"the previous etcd did not stop within {seconds:g} s.")
    had_data = os.path.exists("data")
    while True:
        try:
            with _server(program, lock, seconds) as gone:
                return _serve(listener, None, idle, gone)
        except ServerExited:
            if not had_data:
                remove_tree(Path("data"))
                raise
        # A cleaner of /tmp may have taken part of the data. Nothing is lost with the rest: job
        # directories hold every result, and running jobs register again.
        had_data = False
        remove_tree(Path("data.damaged"))
        os.rename("data", "data.damaged")


def main() -> None:
    """The arguments are a listening descriptor, etcd's path, and its seconds to idle and start."""
    allow_many_files()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            _supervise(listener, sys.argv[2], float(sys.argv[3]), float(sys.argv[4]))
        except (VclustError, OSError) as error:
            _serve(listener, str(error), 0)
        finally:
            with locked(Path(START_LOCK), START_SECONDS, "a client"):
                Path(SUPERVISOR_SOCKET).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
