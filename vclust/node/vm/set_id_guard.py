"""Keeps the process that serves a share from making a set-uid or set-gid program for its guest.

A seccomp filter refuses to create a file with either bit. A change of mode that has one cannot
simply be refused, since each new directory inside a set-gid directory gets that bit in this way.
The filter cannot tell a directory from a file, so it hands such a call to the node agent.
"""

import asyncio
import ctypes
import errno
import fcntl
import os
import re
import select
import socket
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...system.debug_log import ignored

# x86-64's numbers, each with the place of the mode among its arguments.
_FCHMOD, _CHMOD, _FCHMODAT, _OPEN, _OPENAT = 91, 90, 268, 2, 257
_CHANGING = {_FCHMOD: 1, _CHMOD: 1, _FCHMODAT: 2}
_CREATING = {_OPEN: 2, _OPENAT: 3, 85: 1, 133: 1, 259: 2}  # also creat, mknod, mknodat
_UNKNOWN = (437, 452)  # openat2 and fchmodat2, for which callers fall back on the above
_SECCOMP, _PRCTL = 317, 157
_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ERRNO, _ASK = 0x7FFF0000, 0x50000, 0x7FC00000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CALL = struct.Struct("QIIiIQ6Q")  # id, thread, flags, number, architecture, address, arguments
_ANSWER = struct.Struct("QqiI")  # id, value, error, flags


def _program(on_set_gid: int) -> bytes:
    """The filter's code. `on_set_gid` is its verdict on a change to a mode with that bit."""
    refusal = _ERRNO | errno.EPERM
    steps = [(_LOAD, 0, 0, 0)]
    for number in _UNKNOWN:
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]
    for number, place in (_CHANGING | _CREATING).items():
        check = [
            (_LOAD, 0, 0, 16 + 8 * place),
            *((_IF_ANY, 0, 1, stat.S_ISUID), (_RETURN, 0, 0, refusal)),
            (_IF_ANY, 0, 1, stat.S_ISGID),
            (_RETURN, 0, 0, on_set_gid if number in _CHANGING else refusal),
        ]
        if number in (_OPEN, _OPENAT):  # their mode counts only if they create
            creates = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
            check[:0] = [(_LOAD, 0, 0, 8 + 8 * place), (_IF_ANY, 0, len(check), creates)]
        steps += [(_IF_EQUAL, 0, len(check) + 1, number), *check, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, _ALLOW)])


def _install(program: bytes, flags: int) -> int:
    call, code = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    call(*map(ctypes.c_long, (_PRCTL, _NO_NEW_PRIVS, 1, 0, 0, 0)))
    return int(call(*map(ctypes.c_long, (_SECCOMP, _SET_FILTER, flags)), header))


class SetIdGuard:
    """The filter for one process and its children, and the answers to what it hands over."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = -1

    @contextmanager
    def starting(self) -> Iterator[Callable[[], None]]:
        """Start the process within the block. It calls the function just before its exec."""
        ours, theirs = socket.socketpair()

        def confine() -> None:
            if (listener := _install(_program(_ASK), _NEW_LISTENER)) >= 0:
                socket.send_fds(theirs, [b"."], [listener])
            elif _install(_program(_ERRNO), 0) < 0:  # before Linux 5.0: such a change is ignored
                os.write(2, b"this host has no seccomp, which a writable mount needs\n")
                os._exit(1)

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
            error = _change_mode(thread, number, arguments)
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(key, 0, -error, 0))


def _change_mode(thread: int, number: int, arguments: list[int]) -> int:
    """Change the mode for that thread, if the file is a directory. Return the call's errno."""
    place = _CHANGING[number]
    try:
        fd = arguments[0] if number == _FCHMOD else _descriptor_at(thread, arguments[place - 1])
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
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        path = os.pread(memory.fileno(), 32, address)
    found = re.match(rb"(?:/proc/self/fd/)?([0-9]+)\0", path)
    return int(found[1]) if found else -1
