"""Checks that the submitting host and a node reach each other's ports.

They meet in a directory that they share, since the network between them is what is in doubt.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from ...config.settings import Settings
from ...model.errors import VclustError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...model.units import PortRange
from ...network.interfaces import address_on
from ...protocol import tls
from ...system.debug_log import ignored
from ...system.directories import host_name
from ...system.files import entries, refresh
from ...system.records import read_record, write_record

_CONNECT_SECONDS = 3
_CALL_SECONDS = 8  # for the submitting host to see a node's port, and to connect
_SUBMITTER = "submitter.json"
_FIX = "Set `port-range` in config.yaml to ports that the firewall lets through, or open these."


class _Port(Struct):
    hostname: str
    number: int
    ports: PortRange | None  # of which it is one


@contextmanager
def calling_nodes(
    directory: Path, ports: PortRange | None, find: Callable[[Sequence[str]], Mapping[str, str]]
) -> Iterator[None]:
    """Listen, and connect to each node that says where it does. `find` gives nodes' addresses."""
    done = threading.Event()

    def call(path: Path) -> None:
        with ignored(OSError, VclustError):
            if port := read_record(path, _Port):
                _connect(find([path.stem]).get(path.stem, port.hostname), port.number)

    def look(listener: socket.socket) -> None:
        called: set[Path] = set()
        while not done.wait(0.1):  # NFS has no event
            refresh(directory)
            for path in {it for it in entries(directory) if it.suffix == ".node"} - called:
                called.add(path)
                threading.Thread(target=call, args=(path,), daemon=True).start()
            with ignored(OSError):
                while True:
                    listener.accept()[0].close()

    with tls.listen(ports) as listener:
        listener.setblocking(False)
        write_record(directory / _SUBMITTER, _Port(host_name(), listener.getsockname()[1], ports))
        (thread := threading.Thread(target=look, args=(listener,), daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def check_ports(directory: Path) -> list[Finding]:
    """The node's part. Without a shared directory there is nothing to check."""
    submitter = read_record(directory / _SUBMITTER, _Port)
    return examine("ports", lambda: _probe(directory, submitter), _FIX) if submitter else []


def check_interface(settings: Settings) -> list[Finding]:
    name = settings.interface
    return examine("interface", lambda: f"{name} has {address_on(name)}", "") if name else []


def _probe(directory: Path, submitter: _Port) -> Iterator[Finding]:
    ports, there = submitter.ports, submitter.hostname
    which = f"ports {ports[0]} to {ports[1]}" if ports else "the kernel's ephemeral ports"
    with tls.listen(ports) as listener:
        node = os.environ.get("SLURMD_NODENAME", host_name())
        own = _Port(host_name(), listener.getsockname()[1], ports)
        write_record(directory / f"{node}.node", own)
        try:
            _connect(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", there), submitter.number)
        except OSError:
            detail = f"it cannot reach {which} of {there}, so `alloc` there serves no client here"
            yield Finding("ports", WARNING, detail, _FIX)
        listener.settimeout(_CALL_SECONDS)
        try:
            listener.accept()[0].close()
        except TimeoutError:
            yield Finding("ports", FAILURE, f"{there} cannot reach {which} of this node", _FIX)
        else:
            yield Finding("ports", OK, f"{there} reaches {which}")


def _connect(address: str, port: int) -> None:
    socket.create_connection((address, port), _CONNECT_SECONDS).close()
