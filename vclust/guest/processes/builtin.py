"""Commands that the agent brings along, named `vclust:NAME`. Each runs in a fork of it."""

import _socket
import _thread
import errno
import fcntl
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .. import faults
from ..ports import relay
from ..setup import cloud_init, mounts
from ..wire import MAX_REPLY

PREFIX = "vclust:"
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878
_FROZEN_SECONDS = 60
_POLL_SECONDS = 0.1


def perform(argv: list[str], in_vm: bool) -> int:
    os.closerange(3, 1 << 16)  # other commands' pipes, which an exec would have closed
    name = argv[0].removeprefix(PREFIX)
    try:
        if name not in _COMMANDS or not (in_vm or name in ("connect", "await-port", "relay")):
            raise OSError(f"this agent has no {argv[0]}")
        _COMMANDS[name](*argv[1:])
    except Exception as error:  # nothing else could report it
        os.write(2, os.fsencode(f"{error}\n"))
        return faults.code_of(error)
    return 0


def _await_port(port: str, timeout: str, *addresses: str) -> _socket.socket:
    deadline = time.monotonic() + float(timeout)
    while not (peer := _first_to_answer(addresses, int(port))):
        if time.monotonic() > deadline:
            raise OSError(f"nothing listens on port {port}")
        time.sleep(_POLL_SECONDS / 2)
    return peer


def _connect(port: str, timeout: str, *addresses: str) -> None:
    peer = _await_port(port, timeout, *addresses)
    peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)

    def send() -> None:
        with suppress(OSError):
            _copy(0, peer.fileno())
            peer.shutdown(_socket.SHUT_WR)

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    _thread.start_new_thread(send, ())
    with suppress(BrokenPipeError):
        _copy(peer.fileno(), 1)


def _first_to_answer(addresses: tuple[str, ...], port: int) -> _socket.socket | None:
    for address in addresses:
        with suppress(OSError):
            peer = _socket.socket(relay.family_of(address))
            if not peer.connect_ex((address.encode(), port)):
                return peer
            peer.close()
    return None


def _copy(source: int, target: int) -> None:
    while data := memoryview(os.read(source, 1 << 18)):
        while data:
            data = data[os.write(target, data) :]


def _freeze() -> None:
    """Freeze the file systems until stdin ends. They thaw whatever becomes of the host."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with ExitStack() as frozen:
        for source, path, _, options in reversed(mounts.mounted()):
            if source.startswith("/dev/") and options.startswith("rw"):
                fd = os.open(path, os.O_RDONLY)
                try:
                    fcntl.ioctl(fd, _FIFREEZE, 0)
                    frozen.callback(fcntl.ioctl, fd, _FITHAW, 0)
                except OSError as error:
                    if error.errno not in (errno.EOPNOTSUPP, errno.EBUSY, errno.ENOTTY):
                        raise OSError(f"cannot freeze {path}: {error.strerror}") from None
        os.write(1, b"\n")
        if not select.select([0], [], [], _FROZEN_SECONDS)[0]:
            raise OSError(f"the file systems thawed after {_FROZEN_SECONDS} s")


def _resume(now: str) -> None:
    time.clock_settime(time.CLOCK_REALTIME, float(now))
    mounts.put_back()


def _zero_free_memory(zeros: str) -> None:
    from ..saving import free_memory

    free_memory.zero(int(zeros))


def _list_files(*places: str) -> None:
    """List those that are in use at the places: each program after an x, then others after a -."""
    from ..saving import holders

    found = {(not it.is_program, it.path) for it in holders.uses([*places])}
    listing = "".join(f"{'-' if is_data else 'x'}{path}\0" for is_data, path in sorted(found))
    os.write(1, os.fsencode(listing)[:MAX_REPLY])


def _build(kind: str, order: str) -> None:
    from ..building import steps

    steps.perform(kind, order)


def _furnish(*number: str) -> None:
    """Give a service its volumes and files. With a number, renew only that copy of a file."""
    from ..stack import furnishing

    if number:
        furnishing.update_file(*number)
    else:
        furnishing.furnish()


_COMMANDS: dict[str, Callable[..., object]] = {
    "await-port": _await_port,
    "build": _build,
    "connect": _connect,
    "relay": relay.serve,
    "await-cloud-init": cloud_init.await_end,
    "freeze": _freeze,
    "zero-free-memory": _zero_free_memory,
    "list-files": _list_files,
    "unmount": mounts.set_aside,
    "resume": _resume,
    "furnish": _furnish,
}
