"""Unix sockets at paths of any length."""

import os
import socket
from collections.abc import Callable
from pathlib import Path


def _open(path: Path, attach: Callable[[socket.socket, str], None], kind: int) -> socket.socket:
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    result = socket.socket(socket.AF_UNIX, kind)
    try:
        attach(result, f"/proc/self/fd/{directory}/{path.name}")  # an address holds 107 bytes
    except BaseException:
        result.close()
        raise
    finally:
        os.close(directory)
    return result


def bind(path: Path, kind: int) -> socket.socket:
    path.unlink(missing_ok=True)
    return _open(path, socket.socket.bind, kind)


def listen(path: Path) -> socket.socket:
    listener = bind(path, socket.SOCK_STREAM)
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(path: Path) -> socket.socket | None:
    """Connect to a socket. Return None if nobody listens there."""
    try:
        return _open(path, socket.socket.connect, socket.SOCK_STREAM)
    except (FileNotFoundError, ConnectionError):
        return None
