"""Gives a service's VM its volumes, files and kernel settings. node/stack/furnishing.py says which.

The VM's shares are mounted by then. Each mount is made after those that it lies within.
"""

import os
from collections.abc import Callable
from typing import Any

from .. import libc, wire
from ..files import read, write
from ..programs import run
from ..setup import mounts
from ..setup.mounts import HIDDEN
from . import nfs

_IMAGE = f"{HIDDEN}/image"  # the root, without what is mounted on it
_DISKS, _SHARED = f"{HIDDEN}/volumes", f"{HIDDEN}/shared"
_DONE = f"{HIDDEN}/furnished"
_TMPFS_FLAGS = mounts.FLAGS | {"exec": 0, "suid": 0, "dev": 0, "defaults": 0}
Fields = dict[str, Any]


def furnish() -> None:
    order = wire.decode(_input())
    os.umask(0o022)
    os.makedirs(HIDDEN, exist_ok=True)
    os.chmod(HIDDEN, 0o700)
    # A restored VM gets its order again, and may still be at the first.
    os.lockf(os.open(f"{HIDDEN}/lock", os.O_WRONLY | os.O_CREAT), os.F_LOCK, 0)
    if os.path.exists(_DONE):
        return
    _bind("/", _IMAGE)
    libc.mount("", _IMAGE, flags=libc.PRIVATE)
    if not os.path.exists(_DISKS):
        _open_own_volumes(order["volumes"], order["mounts"])
    if order["only_serves"]:
        libc.unmount(_IMAGE)
        return
    for name, value in order["sysctls"]:
        _set_sysctl(name, value)
    shares = {path: os.open(path, os.O_PATH) for path in order["shares"]}
    for volume in (it for it in order["volumes"] if it["server"]):
        nfs.attach(
            volume["server"], number := volume["number"], f"{_SHARED}/{number}", order["seconds"]
        )
    steps = [*order["mounts"], *({"kind": "share", "target": path} for path in shares)]
    for step in sorted(steps, key=lambda it: it["target"].split("/")):
        try:
            _KINDS[step["kind"]](step | {"fd": shares.get(step["target"])})
        except OSError as error:
            raise OSError(f"cannot mount {step['target']}: {error.strerror or error}") from None
    libc.unmount(_IMAGE)
    if order["workdir"]:
        os.makedirs(order["workdir"], exist_ok=True)
    _set_resolver(order["resolver"])
    if order["read_only"]:
        libc.set_read_only("/")
    write(_DONE, "")


def update_file(number: str) -> None:
    """Give a copy of the host's file what is on stdin."""
    path, content = f"{HIDDEN}/files/{number}", os.fsdecode(_input())
    if read(path) != content:
        write(path, content)


def _input() -> bytes:
    with open(0, "rb", closefd=False) as file:
        return file.read()


def _set_sysctl(name: str, value: str) -> None:
    path = "/proc/sys/" + (name if "/" in name else name.replace(".", "/"))
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(os.fsencode(value))
    except FileNotFoundError:
        raise OSError(f"this kernel has no sysctl {name}") from None
    except OSError as error:
        raise OSError(f"cannot set the sysctl {name} to {value}: {error.strerror}") from None


def _set_resolver(rows: list[str]) -> None:
    """Put those rows in place of the present ones of their kinds."""
    if rows:
        kinds = {row.split()[0] for row in rows}
        kept = [it for it in read("/etc/resolv.conf").splitlines() if it.split(" ")[0] not in kinds]
        write("/etc/resolv.conf", "".join(f"{row}\n" for row in (*rows, *kept)))


def _open_own_volumes(volumes: list[Fields], steps: list[Fields]) -> None:
    """Mount the disks that this VM has, and fill them before any other VM can."""
    own = {it["number"]: it["disk"] for it in volumes if it["disk"]}
    for number, disk in own.items():
        mounts.mount_disk(mounts.find_disk(disk), f"{_DISKS}/{number}")
    if served := {it["number"]: it["users"] for it in volumes if it["users"]}:
        for step in steps:
            if step["kind"] == "volume" and step["number"] in served:
                _fill(step)
        nfs.serve(_DISKS, served)


def _volume(number: int) -> str:
    return f"{_SHARED if os.path.isdir(f'{_SHARED}/{number}') else _DISKS}/{number}"


def _in_image(path: str) -> str:
    """Where the image has that path. Its links are followed as they would be in the root."""
    return _IMAGE + os.path.realpath(path)


def _mount_volume(step: Fields) -> None:
    _fill(step)
    data = f"{_volume(step['number'])}/data"
    source = os.path.realpath(f"{data}/{step['subpath']}")
    if not f"{source}/".startswith(f"{data}/") or not os.path.exists(source):
        raise OSError(f"the volume has no {step['subpath']}")
    _bind(source, step["target"], step["read_only"])


def _fill(step: Fields) -> None:
    """Copy the image's directory into an empty volume. A copy that was cut short is made again."""
    home, given = _volume(step["number"]), _in_image(step["target"])
    data, unfinished = f"{home}/data", f"{home}/unfinished"
    if not step["copies"] or not os.path.isdir(given) or given.removeprefix(_IMAGE) in mounts.made:
        return
    with open(f"{home}/lock", "ab") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, 0)
        if os.listdir(data) and not os.path.exists(unfinished):
            return
        if os.listdir(given):
            write(unfinished, "")
            libc.sync(home)
            if error_text := run("cp", "-a", f"{given}/.", data):
                raise OSError(f"cannot copy the image's files into the volume: {error_text}")
            for path in sorted(mounts.made, reverse=True):
                if (_IMAGE + path).startswith(f"{given}/"):
                    os.rmdir(data + (_IMAGE + path).removeprefix(given))
        found = os.stat(given)
        os.chown(data, found.st_uid, found.st_gid)
        os.chmod(data, found.st_mode & 0o7777)
        if os.path.exists(unfinished):
            libc.sync(home)
            os.unlink(unfinished)
            libc.sync(home)


def _mount_anonymous(step: Fields) -> None:
    """Mount a volume that lasts as long as the root, and so can be the image's own directory."""
    source = _in_image(step["target"])
    if not step["copies"]:
        source = f"{_IMAGE}/var/lib/vclust/volumes{step['target']}"
    os.makedirs(source, exist_ok=True)
    _bind(source, step["target"], step["read_only"])


def _mount_tmpfs(step: Fields) -> None:
    words, target = step["options"], step["target"]
    kept = [it for it in ("noexec", "nosuid", "nodev") if it[2:] not in words]  # as Docker has it
    flags = sum({_TMPFS_FLAGS.get(word, 0) for word in (*kept, *words)})
    os.makedirs(target, exist_ok=True)
    libc.mount("tmpfs", target, "tmpfs", flags, ",".join(w for w in words if w not in _TMPFS_FLAGS))


def _mount_copy(step: Fields) -> None:
    """Mount a copy of a file. It is in memory, so that no saved image has a secret."""
    os.makedirs(f"{HIDDEN}/files", exist_ok=True)
    with open(source := f"{HIDDEN}/files/{step['number']}", "wb") as file:
        file.write(step["content"].encode("latin-1"))
    os.chown(source, step["uid"], step["gid"])
    os.chmod(source, step["mode"])
    _bind(source, step["target"], read_only=True)


def _mount_linked(step: Fields) -> None:
    _bind(step["source"], step["target"])


def _uncover_share(step: Fields) -> None:
    """Move a share on top of what has been mounted over it since."""
    target, source = step["target"], f"/proc/self/fd/{step['fd']}"
    if not os.path.exists(target) or not os.path.samefile(target, source):
        os.makedirs(target, exist_ok=True)
        libc.mount(source, target, flags=libc.MOVE)


def _bind(source: str, target: str, read_only: bool = False) -> None:
    target = os.path.realpath(target)
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        write(target, "")
    libc.mount(source, target, flags=libc.BIND)
    if read_only:
        libc.set_read_only(target)


_KINDS: dict[str, Callable[[Fields], None]] = {
    "volume": _mount_volume,
    "anonymous": _mount_anonymous,
    "tmpfs": _mount_tmpfs,
    "copy": _mount_copy,
    "linked": _mount_linked,
    "share": _uncover_share,
}
