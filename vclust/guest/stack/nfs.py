"""Shares named volumes among VMs, through the kernel's NFS 4 and no daemon.

The server would ask mountd who may have what. Here it is given all the answers beforehand.
"""

import _socket
import os
import time
from contextlib import closing, suppress

from .. import libc
from ..files import write
from ..programs import run
from ..setup.mounts import HIDDEN

_CONTROL = f"{HIDDEN}/nfsd"
_NEVER = 2**31 - 1  # when an answer expires
_PORT = 20490  # a service may be an NFS server itself, in user space
_THREADS = 4
_LEAST_GRACE = 10  # seconds, in which a new server lets clients take back their locks
_ANY_PORT, _NO_SUBTREE_CHECK, _HAS_FSID = 0x2, 0x400, 0x2000
# A new file or a change shows at the next open, and else within a second.
_OPTIONS = f"vers=4.2,port={_PORT},hard,lookupcache=positive,actimeo=1"


def serve(root: str, users: dict[int, list[str]]) -> None:
    """Let those addresses have the volume with each number, which is mounted in `root`."""
    run("modprobe", "nfsd")
    os.makedirs(_CONTROL, exist_ok=True)
    try:
        libc.mount("nfsd", _CONTROL, "nfsd")
    except OSError:
        raise OSError("this kernel has no NFS server, which a shared volume needs") from None
    write("/proc/sys/fs/leases-enable", "0")  # with a delegation, a client could hold writes back
    flags = _ANY_PORT | _NO_SUBTREE_CHECK | _HAS_FSID
    for address in {it for some in users.values() for it in some}:
        _answer("auth.unix.ip", f"nfsd {address} {_NEVER} {address}")
        paths = {0: root} | {n + 1: f"{root}/{n}" for n, some in users.items() if address in some}
        for fsid, path in paths.items():
            _answer("nfsd.export", f"{address} {path} {_NEVER} {flags} 65534 65534 {fsid}")
            _answer("nfsd.fh", f"{address} 1 \\x{fsid.to_bytes(4, 'little').hex()} {_NEVER} {path}")
    write(f"{_CONTROL}/versions", "-3 +4\n")
    write(f"{_CONTROL}/nfsv4gracetime", f"{_LEAST_GRACE}\n")
    with suppress(OSError):  # a later kernel keeps no records without a daemon
        os.mkdir(records := f"{HIDDEN}/nfs-clients")
        write(f"{_CONTROL}/nfsv4recoverydir", f"{records}\n")
    write(f"{_CONTROL}/portlist", f"tcp {_PORT}\n")
    write(f"{_CONTROL}/threads", f"{_THREADS}\n")
    with suppress(OSError):  # without records, clients wait it out at their first open
        write(f"{_CONTROL}/v4_end_grace", "Y\n")


def attach(server: str, number: int, path: str, seconds: float) -> None:
    """Mount a volume of another VM's, which may still be starting."""
    run("modprobe", "nfsv4")
    os.makedirs(path, exist_ok=True)
    deadline = time.monotonic() + seconds
    while not _answers(server):
        if time.monotonic() > deadline:
            raise OSError(f"{server}, which has its volume, did not answer within {seconds:g} s")
        time.sleep(0.1)
    try:
        libc.mount(f"{server}:/{number}", path, "nfs4", options=f"{_OPTIONS},addr={server}")
    except OSError as error:
        raise OSError(f"cannot mount a shared volume through NFS 4: {error.strerror}") from None


def _answer(cache: str, row: str) -> None:
    write(f"/proc/net/rpc/{cache}/channel", f"{row}\n")


def _answers(server: str) -> bool:
    with closing(_socket.socket()) as probe:
        probe.settimeout(1)
        return not probe.connect_ex((server.encode(), _PORT))
