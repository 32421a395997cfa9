"""Who the system tests run commands as: never root, so that nothing passes by privilege."""

import ctypes
import os
import pwd
import sys
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int

    @property
    def switch(self):
        """Arguments for Popen."""
        if self.uid == os.getuid():
            return {}
        return {"user": self.uid, "group": self.gid, "extra_groups": []}


def _check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source, target, kind="", flags=0, data=""):
    names = (os.fsencode(value) for value in (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), data.encode()), f"mount {target}")


def _expose(paths):
    """Put a passable directory over any closed one on the way, as /root is to a checkout there."""
    handles = {path: os.open(path, os.O_PATH) for path in paths}
    for path, handle in handles.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                _mount("tmpfs", parent, "tmpfs", data="mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            _mount(f"/proc/self/fd/{handle}", path, flags=_MS_BIND | _MS_REC)
        os.close(handle)


def make_account(scratch):
    """Root gets a new user, who exists only in this process's own mount namespace."""
    if os.getuid():
        return Account(pwd.getpwuid(os.getuid()).pw_name, os.getuid(), os.getgid())
    uid = 40_000 + os.getpid() % 20_000
    _check(_libc.unshare(_CLONE_NEWNS), "unshare")
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    os.umask(0o022)
    for name, line in (
        ("passwd", f"tester:x:{uid}:{uid}::/:/bin/sh"),
        ("group", f"tester:x:{uid}:"),
    ):
        (scratch / name).write_text(Path("/etc", name).read_text() + line + "\n")
        _mount(scratch / name, f"/etc/{name}", flags=_MS_BIND)
    _expose([CHECKOUT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()])
    return Account("tester", uid, uid)
