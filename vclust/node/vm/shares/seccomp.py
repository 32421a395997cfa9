"""The seccomp filter of a process that serves a share. `guard` answers what it hands over.

It refuses to create a file with a set-uid or set-gid bit. A change of mode that has the second
cannot simply be refused, since each new directory inside a set-gid directory gets it in this way.
"""

import ctypes
import errno
import os
import stat
import struct
from typing import NamedTuple

# x86-64's numbers.
FCHMOD, FCHOWNAT = 91, 260
_CHMOD, _FCHMODAT, _OPEN, _OPENAT, _MKNODAT = 90, 268, 2, 257, 259
# Each with the place of the mode among its arguments.
CHANGING_MODE = {FCHMOD: 1, _CHMOD: 1, _FCHMODAT: 2}
_CREATING = {_OPEN: 2, _OPENAT: 3, 85: 1, 133: 1, _MKNODAT: 2}  # also creat and mknod
# Each with the places of the names that a guest chooses. A directory comes before each.
NAMING = {
    **dict.fromkeys((_OPENAT, 258, _MKNODAT, 263), (1,)),  # also mkdirat and unlinkat
    **dict.fromkeys((264, 316, 265), (1, 3)),  # renameat, renameat2, linkat
    266: (2,),  # symlinkat
}
_UNKNOWN = (437, 452)  # openat2 and fchmodat2, for which callers fall back on the above
# setgroups, setresuid and setresgid, by which virtiofsd would act as the guest's user; and syncfs,
# which would wait for all that others have written to the host's file system.
_SKIPPED = (116, 117, 119, 306)
_AT_FDCWD = -100 & 0xFFFFFFFF

_SECCOMP, _PRCTL = 317, 157
_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ERRNO, _ASK = 0x7FFF0000, 0x50000, 0x7FC00000

_Step = tuple[int, int, int, int]


class Policy(NamedTuple):
    is_virtiofsd: bool = False  # its guest's users all act as the job's owner, as on 9p
    checks_names: bool = False  # it has no sandbox, and would follow a guest's `../..`


def install(policy: Policy) -> int | None:
    """Confine this process. Return the descriptor to which calls are handed, if there is one."""
    if (listener := _install(_program(policy, _ASK), _NEW_LISTENER)) >= 0:
        return listener
    # Before Linux 5.0, and below another listener, such calls are ignored.
    if policy.checks_names or _install(_program(policy, _ERRNO), 0) < 0:
        os.write(2, b"this host lacks the seccomp filters that this mount needs\n")
        os._exit(1)
    return None


def _program(policy: Policy, asking: int) -> bytes:
    """The filter's code. `asking` is its verdict on a call that it cannot judge."""
    rules = {number: [_return(_ERRNO | errno.ENOSYS)] for number in _UNKNOWN}
    for number, place in (CHANGING_MODE | _CREATING).items():
        refusal = _return(_ERRNO | errno.EPERM)
        check = [_load(place), (_IF_ANY, 0, 1, stat.S_ISUID), refusal]
        check += [
            (_IF_ANY, 0, 1, stat.S_ISGID),
            refusal if number in _CREATING else _return(asking),
        ]
        if number in (_OPEN, _OPENAT):  # their mode counts only if they create
            creates = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
            check[:0] = [_load(place - 1), (_IF_ANY, 0, len(check), creates)]
        rules[number] = check
    rules[FCHOWNAT] = [_return(asking)]
    if policy.is_virtiofsd:
        rules |= {number: [_return(_ERRNO)] for number in _SKIPPED}
    for number, places in NAMING.items() if policy.checks_names else ():
        rules.setdefault(number, []).extend(  # its own paths, as it starts, have no directory
            [_load(places[-1] - 1), (_IF_EQUAL, 1, 0, _AT_FDCWD), _return(asking)]
        )
    steps: list[_Step] = [(_LOAD, 0, 0, 0)]
    for number, check in rules.items():
        steps += [(_IF_EQUAL, 0, len(check) + 1, number), *check, _return(_ALLOW)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _return(_ALLOW)])


def _load(argument: int) -> _Step:
    return _LOAD, 0, 0, 16 + 8 * argument


def _return(verdict: int) -> _Step:
    return _RETURN, 0, 0, verdict


def _install(program: bytes, flags: int) -> int:
    call, code = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    call(*map(ctypes.c_long, (_PRCTL, _NO_NEW_PRIVS, 1, 0, 0, 0)))
    return int(call(*map(ctypes.c_long, (_SECCOMP, _SET_FILTER, flags)), header))
