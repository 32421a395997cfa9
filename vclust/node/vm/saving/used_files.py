"""The host's files that a guest's processes have open, which virtiofsd opens again by name.

The guest says which they are. vclust only ever looks at them, and only within its mounts.
"""

import os
import posixpath
from collections.abc import Sequence
from functools import lru_cache

from ....checkpoints.work import UsedFile
from ....images import blobs
from ....model.errors import UsageError
from ....model.text import printable
from ....system.debug_log import ignored
from ....system.files import fingerprint
from ....vm.boot.hostfs import HostfsBoot
from ....vm.devices import BlankDisk
from ....vm.spec import VmSpec

_DELETED = " (deleted)"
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


def described(spec: VmSpec, found: dict[str, bool]) -> tuple[UsedFile, ...]:
    return tuple(
        UsedFile(path, _checksum(_on_host(spec, path)) if is_program else "")
        for path, is_program in found.items()
    )


def vanished(spec: VmSpec, files: Sequence[UsedFile]) -> list[str]:
    """The paths of those that are gone. Raise UsageError if a program is, or has changed."""
    for file in files:
        if file.sha256 and _checksum(host := _on_host(spec, file.path)) != file.sha256:
            how = "has changed" if os.path.exists(host) else "has vanished"
            raise UsageError(
                f"a process in it runs {printable(host)}, which {how} since the checkpoint.",
                "Put the earlier file back.",
            )
    paths = (_on_host(spec, file.path) for file in files)
    return [printable(path) for path in paths if not os.path.exists(path)]


def _on_host(spec: VmSpec, path: str) -> str:
    for mount in sorted(spec.mounts, key=lambda mount: mount.guest, reverse=True):
        if _is_in(path, mount.guest):
            return mount.host + path.removeprefix(mount.guest)
    own = (*_GUESTS_OWN, *(it.disk.path for it in spec.all(BlankDisk)))
    is_hosts = isinstance(spec.boot, HostfsBoot) and not any(_is_in(path, it) for it in own)
    return path if is_hosts else ""


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _checksum(path: str) -> str:
    with ignored(OSError):
        if os.path.isfile(path):
            return _known_checksum(path, *fingerprint(path))
    return ""


@lru_cache(4096)
def _known_checksum(path: str, *_fingerprint: int) -> str:
    return blobs.checksum(path)
