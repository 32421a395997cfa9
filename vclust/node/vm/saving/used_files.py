"""The host's files that a guest's processes have open, which virtiofsd opens again by name.

The guest says which they are. vclust only ever looks at them, and only within its mounts.
"""

import hashlib
import os
import posixpath
from collections.abc import Sequence
from functools import lru_cache

from ....checkpoints.work import UsedFile
from ....images.blobs import Progress
from ....model.errors import UsageError
from ....model.text import printable
from ....system.debug_log import ignored
from ....system.files import fingerprint
from ....vm.boot.hostfs import HostfsBoot
from ....vm.devices import BlankDisk
from ....vm.spec import VmSpec

_DELETED = " (deleted)"
_MAX_CHECKED = 2 << 30  # bytes of programs and libraries, for each VM
_GUESTS_OWN = ("/proc", "/sys", "/dev", "/run", "/.vclust")


def places(spec: VmSpec) -> list[str]:
    """The guest's directories that may have such files."""
    if not spec.uses_virtiofs:
        return []
    return ["/"] if isinstance(spec.boot, HostfsBoot) else [mount.guest for mount in spec.mounts]


def present(spec: VmSpec, listing: bytes) -> dict[str, bool]:
    """The files in a guest's listing that are the host's, each with whether it is a program."""
    found: dict[str, bool] = {}
    for entry in os.fsdecode(listing).split("\0")[:-1]:
        path = posixpath.normpath("/" + entry[1:].lstrip("/"))
        host = _on_host(spec, path)
        is_nameless = path.endswith(_DELETED) and any(_is_in(path, m.guest) for m in spec.mounts)
        if host and (is_nameless or os.path.exists(host)):
            found.setdefault(path, entry.startswith("x") and os.path.isfile(host))
    return found


def described(spec: VmSpec, found: dict[str, bool], progress: Progress) -> tuple[UsedFile, ...]:
    files, room = [], _MAX_CHECKED
    for path, is_program in found.items():
        if progress.abandoned.is_set():
            raise InterruptedError
        sha256, size = _checksum(_on_host(spec, path), room) if is_program else ("", 0)
        files.append(UsedFile(path, sha256))
        room -= size
    return tuple(files)


def vanished(spec: VmSpec, files: Sequence[UsedFile]) -> list[str]:
    """The paths of the files that are gone. Raise UsageError if a program is, or has changed."""
    for file in files:
        host = _on_host(spec, file.path)
        if file.sha256 and _checksum(host, _MAX_CHECKED)[0] != file.sha256:
            name = printable(host or file.path)
            how = "has changed" if os.path.exists(host) else "has vanished"
            raise UsageError(
                f"a process in it runs {name}, which {how} since the checkpoint.",
                "Put the earlier file back.",
            )
    paths = (_on_host(spec, file.path) for file in files)
    return [printable(path) for path in paths if path and not os.path.exists(path)]


def _on_host(spec: VmSpec, path: str) -> str:
    """Its path on the host. The guest's kernel follows links itself, so one is never a part."""
    for mount in sorted(spec.mounts, key=lambda mount: mount.guest, reverse=True):
        if _is_in(path, mount.guest):
            host = os.path.realpath(mount.host).rstrip("/") + path.removeprefix(mount.guest)
            return host if os.path.realpath(host) == host else ""
    own = (*_GUESTS_OWN, *(it.disk.path for it in spec.all(BlankDisk)))
    is_hosts = isinstance(spec.boot, HostfsBoot) and not any(_is_in(path, it) for it in own)
    return path if is_hosts and os.path.realpath(path) == path else ""


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _checksum(path: str, most: int) -> tuple[str, int]:
    """The checksum of a plain file of at most that size, and its size."""
    with ignored(OSError):
        if os.path.isfile(path) and (facts := fingerprint(path))[0] <= most:
            return _known_checksum(path, *facts), facts[0]
    return "", 0


@lru_cache(4096)
def _known_checksum(path: str, size: int, *_rest: int) -> str:
    found = hashlib.sha256()
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        while size and (data := file.read(min(size, 1 << 20))):  # the guest can make it grow
            found.update(data)
            size -= len(data)
    return found.hexdigest()
