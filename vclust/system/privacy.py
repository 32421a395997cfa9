"""Directories for keys and secrets. The mode that mkdir is given does not make one private.

A POSIX ACL is cut down to that mode. But NFSv4, GPFS and ZFS may let a new directory inherit its
parent's ACL instead, and a mount such as CIFS may give everything one mode.
"""

import os
import stat
import struct
from pathlib import Path

from ..model.errors import UsageError
from .debug_log import ignored
from .directories import make_directory, user_name

_NFS4_ACL = "system.nfs4_acl"  # a count and its entries, in XDR, as RFC 7530 has them
_ENTRY = struct.Struct(">4I")  # type, flags, rights, and the length of the name that follows
_ALLOWS, _IS_GROUP = 0, 0x40
_HARMLESS = 0x80 | 0x8 | 0x2_0000 | 0x10_0000  # to read attributes and the ACL, and to synchronize
_ALL_RIGHTS = 0x1F_01FF
_OWNER_ONLY = struct.pack(">I", 1) + _ENTRY.pack(_ALLOWS, 0, _ALL_RIGHTS, 6) + b"OWNER@\0\0"


def make_private(directory: Path, hint: str) -> Path:
    """Make a directory if need be, and close it to others. Raise UsageError if it stays open."""
    if _opening(make_directory(directory)):
        with ignored(OSError):
            directory.chmod(0o700)
        with ignored(OSError):
            os.setxattr(directory, _NFS4_ACL, _OWNER_ONLY)
        if opening := _opening(directory):
            raise UsageError(f"{directory} is to hold keys, and its storage keeps {opening}.", hint)
    return directory


def _opening(directory: Path) -> str | None:
    """What lets others into a directory, if anything does."""
    if (mode := stat.S_IMODE(directory.stat().st_mode)) & 0o077:
        return f"its mode at {mode:o}"
    with ignored(OSError):  # it is not on NFSv4
        if others := admitted_by(os.getxattr(directory, _NFS4_ACL)):
            return f"an ACL that admits {others[0]!r}"
    return None


def admitted_by(acl: bytes) -> list[str]:
    """Those whom an NFSv4 ACL lets at a directory or at what is made in it, but for this user."""
    found, offset = [], 4
    while offset + _ENTRY.size <= len(acl):
        kind, flags, rights, length = _ENTRY.unpack_from(acl, offset)
        offset += _ENTRY.size
        who = acl[offset : offset + length].decode(errors="replace")
        offset += length + -length % 4
        is_named = not flags & _IS_GROUP and who.partition("@")[0] in (
            user_name(),
            str(os.getuid()),
        )
        if kind == _ALLOWS and rights & ~_HARMLESS and who != "OWNER@" and not is_named:
            found.append(who)
    return found
