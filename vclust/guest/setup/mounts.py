"""Directories that the host shares. QEMU cannot save a VM while one is mounted through 9p."""

import json
import os
from contextlib import ExitStack

from .. import faults, freezer
from ..files import read, write
from ..kernel import kernel_version
from ..programs import run

_OPTIONS = {
    "9p": "trans=virtio,version=9p2000.L,msize=512000,access=any",
    "virtiofs": "rw",
}
# From this kernel on, the only 9p modes that can map a file for writing also hold writes back,
# and two VMs that append to one file then overwrite each other.
_CACHES_WRITES = (6, 4)
_SET_ASIDE = "/run/vclust-mounts"
# Linux 6.12 shows 9p's cache mode as a number, and takes only its name.
_CACHE_MODES = {"1": "readahead", "5": "mmap", "f": "loose", "8f": "fscache"}


def mounted() -> list[list[str]]:
    """Each mount's source, place, type and options, in the order of mounting."""

    def plain(field: str) -> str:
        for character in " \t\n\\":
            field = field.replace(f"\\{ord(character):03o}", character)
        return field

    return [list(map(plain, row.split(" ")[:4])) for row in read("/proc/mounts").split("\n")[:-1]]


def share(tag: str, path: str, read_only: bool, kind: str) -> None:
    """Mount a share, unless the guest has done so by itself."""
    if not any(row[0] == tag and row[2] == kind for row in mounted()):
        options = [_OPTIONS[kind]]
        if kind == "9p" and kernel_version(os.uname().release) < _CACHES_WRITES:
            options.append("cache=mmap")
        if read_only:
            options.append("ro")
        _mount(tag, path, kind, ",".join(options))


def set_aside() -> None:
    """Unmount all 9p shares or none. Processes are held, lest one write to a mount point."""
    shares = [row for row in mounted() if row[2] == "9p"]
    details = [
        row.split(" ") for row in read("/proc/self/mountinfo").split("\n") if " - 9p " in row
    ]
    for index, (row, fields) in enumerate(zip(shares, details, strict=False)):
        if fields[3] != "/" or any(other[0] == row[0] for other in shares[:index]):
            raise OSError(f"the mount {row[1]} is a bind mount of a share. Unmount it first")
    if shares:
        freezer.freeze()
    write(_SET_ASIDE, json.dumps(shares))
    for _, path, *_ in reversed(shares):
        if error_text := run("umount", path):
            put_back()
            if "busy" in error_text:
                raise faults.Fault(faults.BUSY, f"the mount {path} is busy")
            raise OSError(f"the mount {path} cannot be unmounted ({error_text})")


def put_back() -> None:
    present = [row[:3] for row in mounted()]
    with ExitStack() as steps:  # in reverse order, and each even if the one before fails
        steps.callback(freezer.thaw)
        steps.callback(write, _SET_ASIDE, "")
        for tag, path, kind, options in reversed(json.loads(read(_SET_ASIDE) or "[]")):
            if [tag, path, kind] not in present:
                options = ",".join(map(_as_given, options.split(",")))
                steps.callback(_mount, tag, path, kind, options)


def _as_given(option: str) -> str:
    name, _, value = option.partition("=")
    mode = _CACHE_MODES.get(value.removeprefix("0x"))
    return f"cache={mode}" if name == "cache" and mode else option


def _mount(tag: str, path: str, kind: str, options: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the mount point {path}: {error.strerror}") from None
    if error_text := run("mount", "-t", kind, "-o", options, tag, path):
        if kind not in read("/proc/filesystems").split():
            code = faults.NO_9P if kind == "9p" else faults.FAILED
            raise faults.Fault(code, f"cannot mount {path}: this kernel has no {kind} file system")
        raise OSError(f"cannot mount {path}: {error_text}")
