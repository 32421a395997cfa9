"""Keeps etcd from reserving 128 MiB for its log, which in a tmpfs would be the job's memory.

etcd has no option for that. But where a file system lacks fallocate it makes sparse files, so a
seccomp filter gives it that answer.
"""

import errno
import os
import struct

_FALLOCATE = {"x86_64": 285, "aarch64": 47, "ppc64le": 309}
_SET_SECCOMP, _NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000


def refuse_fallocate() -> None:
    """Do so for this process and the program that it becomes, if the kernel has seccomp."""
    import ctypes

    if number := _FALLOCATE.get(os.uname().machine):
        steps = [
            (_LOAD, 0, 0, 0),
            (_IF_EQUAL, 0, 1, number),
            (_RETURN, 0, 0, _ERRNO | errno.EOPNOTSUPP),
            (_RETURN, 0, 0, _ALLOW),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
        prctl, program = ctypes.CDLL(None).prctl, (len(steps), ctypes.addressof(code))
        prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        prctl(_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), struct.pack("HP", *program))
