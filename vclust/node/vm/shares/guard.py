"""Confines the process that serves a share, and answers the calls that its filter hands over."""

import asyncio
import ctypes
import errno
import fcntl
import os
import re
import select
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ....system.debug_log import ignored
from . import seccomp

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CALL = struct.Struct("QIIiIQ6Q")  # id, thread, flags, number, architecture, address, arguments
_ANSWER = struct.Struct("QqiI")  # id, value, error, flags
_CONTINUE = 1
_MAX_NAME = 255


class ShareGuard:
    """The filter for one process and its children."""

    def __init__(self, policy: seccomp.Policy) -> None:
        self._loop = asyncio.get_running_loop()
        self._policy = policy
        self._listener = -1

    @contextmanager
    def starting(self) -> Iterator[Callable[[], None]]:
        """Start the process within the block. It calls the function just before its exec."""
        ours, theirs = socket.socketpair()

        def confine() -> None:
            if (listener := seccomp.install(self._policy)) is not None:
                socket.send_fds(theirs, [b"."], [listener])

        with ours:
            with theirs:
                yield confine
            for self._listener in socket.recv_fds(ours, 1, 1)[1]:
                os.set_inheritable(self._listener, False)
                self._loop.add_reader(self._listener, self._answer)

    def close(self) -> None:
        if self._listener >= 0:
            self._loop.remove_reader(self._listener)
            os.close(self._listener)
            self._listener = -1

    def _answer(self) -> None:
        poll = select.poll()
        poll.register(self._listener)
        events = dict(poll.poll(0)).get(self._listener, 0)
        if not events & select.POLLIN:  # receiving would block
            if events & select.POLLHUP:
                self.close()
            return
        with ignored(OSError):  # the call has been interrupted
            call = fcntl.ioctl(self._listener, _RECEIVE, bytes(_CALL.size))
            key, thread, _, number, _, _, *arguments = _CALL.unpack(call)
            error = flags = 0
            if number in seccomp.NAMING:
                error = _check_names(thread, [arguments[it] for it in seccomp.NAMING[number]])
                flags = 0 if error else _CONTINUE
            elif number == seccomp.FCHOWNAT:
                _change_owner(thread, arguments)
            else:
                error = _change_mode(thread, number, arguments)
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(key, 0, -error, flags))


def _check_names(thread: int, addresses: list[int]) -> int:
    """Return an errno unless each is one name within its directory. No link is ever followed."""
    for address in addresses:
        try:
            name, end, _ = _memory(thread, address, _MAX_NAME + 1).partition(b"\0")
        except OSError:
            return errno.EACCES
        if not end:
            return errno.ENAMETOOLONG
        if b"/" in name or name == b"..":
            return errno.EACCES
    return 0


def _change_owner(thread: int, arguments: list[int]) -> None:
    """Do as much of it as the user may. If the rest failed, so would root's `tar -x` in a guest."""
    fd, owner, group = (ctypes.c_int(arguments[place]).value for place in (0, 2, 3))
    with ignored(OSError):
        name = os.fsdecode(_memory(thread, arguments[1], _MAX_NAME + 1).partition(b"\0")[0])
        path = f"/proc/{thread}/fd/{fd}" + (name and f"/{name}")
        uid = -1 if os.getuid() else owner
        if not os.getuid() or group in (os.getgid(), *os.getgroups()):
            os.chown(path, uid, group, follow_symlinks=not name)


def _change_mode(thread: int, number: int, arguments: list[int]) -> int:
    """Change the mode for that thread, if the file is a directory. Return the call's errno."""
    place = seccomp.CHANGING_MODE[number]
    try:
        fd = (
            arguments[0]
            if number == seccomp.FCHMOD
            else _descriptor_at(thread, arguments[place - 1])
        )
    except OSError:  # the host lets no process read another's memory: the change is ignored
        return 0
    try:
        directory = os.open(f"/proc/{thread}/fd/{fd}", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return errno.EPERM
    try:
        os.chmod(f"/proc/self/fd/{directory}", arguments[place] & 0o7777)
    except OSError as error:
        return error.errno or errno.EPERM
    finally:
        os.close(directory)
    return 0


def _descriptor_at(thread: int, address: int) -> int:
    """The descriptor in a path of that thread's. QEMU and virtiofsd name files through /proc."""
    found = re.match(rb"(?:/proc/self/fd/)?([0-9]+)\0", _memory(thread, address, 32))
    return int(found[1]) if found else -1


def _memory(thread: int, address: int, size: int) -> bytes:
    fd = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(fd, size, address)
    finally:
        os.close(fd)
