"""Blank disks, and directories that the host shares.

QEMU cannot save a VM while one is mounted through 9p.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from .. import faults
from ..files import read, write
from ..kernel import kernel_version
from ..programs import run
from ..saving import freezer

SYSTEM_TAG, DATA_TAG = "vclust-system", "vclust-data"  # the host's root, cached and not
HIDDEN = "/dev/.vclust"  # where a service's volumes and files are, before they are bound
_9P = "trans=virtio,version=9p2000.L,msize=512000,access=any"
_DRIVERS = ("9pnet_virtio", "9p", "virtiofs", "ext4")
_DEVICE_SECONDS = 30
# From this kernel on, the only 9p modes that can map a file for writing also hold writes back,
# and two VMs that append to one file then overwrite each other.
_CACHES_WRITES = (6, 4)
_SET_ASIDE = "/dev/.vclust-mounts"  # /run may be read-only
_BOUND = "bind"
# Linux 6.12 shows 9p's cache mode as a number, and takes only its name.
_CACHE_MODES = {"1": "readahead", "5": "mmap", "f": "loose", "8f": "fscache"}
# The options that the kernel takes as flags.
FLAGS = {
    "rw": 0,
    "ro": 1,
    "nosuid": 2,
    "nodev": 4,
    "noexec": 8,
    "sync": 16,
    "dirsync": 128,
    "noatime": 1 << 10,
    "nodiratime": 1 << 11,
    "relatime": 1 << 21,
}
_uses_virtiofs = False
made: list[str] = []  # the directories that are in the root only to be mounted on


def mounted() -> list[list[str]]:
    """Each mount's source, place, type and options, in the order of mounting."""
    rows = (row.split(" ")[:4] for row in read("/proc/mounts").split("\n")[:-1])
    return [[_unescaped(source), _unescaped(path), *rest] for source, path, *rest in rows]


def _details(kind: str) -> list[list[str]]:
    """The fields of mountinfo for each mount of that type, in the order of mounting."""
    rows = read("/proc/self/mountinfo").split("\n")
    return [row.split(" ") for row in rows if f" - {kind} " in row]


def _unescaped(field: str) -> str:
    for character in " \t\n\\" if "\\" in field else "":
        field = field.replace(f"\\{ord(character):03o}", character)
    return field


def load_drivers() -> None:
    """Load what its clones may need, if the guest has it."""
    for name in _DRIVERS:
        run("modprobe", name)


def mount_all(shares: list[tuple[str, str, bool]], kind: str, disks: list[tuple[str, str]]) -> None:
    """Mount each before what lies within it, unless the guest has done so by itself."""
    if not shares and not disks:
        return
    present = {row[0] for row in mounted() if row[2] in (kind, "ext4")}
    steps = [
        (path, tag, partial(share, tag, path, read_only, kind)) for tag, path, read_only in shares
    ]
    for serial, path in disks:
        device = find_disk(serial)
        steps.append((path, device, partial(mount_disk, device, path)))
    for _, source, step in sorted(steps, key=lambda step: step[0]):
        if source not in present:
            step()


def share(tag: str, path: str, read_only: bool, kind: str) -> None:
    options = [_9P] if kind == "9p" else []
    if kind == "9p" and tag == SYSTEM_TAG:
        options.append("cache=loose")
    elif kind == "9p" and kernel_version(os.uname().release) < _CACHES_WRITES:
        options.append("cache=mmap")
    if kind == "9p" and not os.path.exists("/sys/bus/virtio/drivers/9pnet_virtio"):
        run("modprobe", "9pnet_virtio")
    _mount(tag, path, kind, ",".join([*options, "ro" if read_only else "rw"]))


def mount_disk(device: str, path: str) -> None:
    """Mount ext4, with options that save the kernel time and memory for each of its groups."""
    is_eager = kernel_version(os.uname().release) >= (5, 13)
    options = ["noblock_validity", *(["no_prefetch_block_bitmaps"] if is_eager else [])]
    _mount(device, path, "ext4", ",".join(options))


def refresh() -> None:
    """Let a new command see all that others have written. virtiofs trusts a name for a second."""
    if _uses_virtiofs:
        from .. import libc

        # One mount of each file system will do.
        for path in {it[2]: it[4] for it in _details("virtiofs")}.values():
            libc.forget_names(_unescaped(path))


def sync_all_but_root() -> None:
    """Write back what outlasts the VM, at the end of one whose root goes with it."""
    from .. import libc

    for source, path, kind, options in mounted():
        is_stored = kind in ("9p", "virtiofs") or source.startswith("/") or ":" in source
        is_anothers = kind == "nfs4" and os.path.isdir(HIDDEN)  # whose VM may have gone
        if is_stored and path != "/" and options.startswith("rw") and not is_anothers:
            with suppress(OSError):
                libc.sync(path)


def find_disk(serial: str) -> str:
    """The device with that serial number. In a cold boot, udev may still be loading its driver."""
    deadline = time.monotonic() + _DEVICE_SECONDS
    while time.monotonic() < deadline:
        for name in sorted(os.listdir("/sys/block"), reverse=True):
            is_found = name.startswith("vd") and read(f"/sys/block/{name}/serial") == serial
            if is_found and os.path.exists(f"/dev/{name}"):
                return f"/dev/{name}"
        time.sleep(0.05)
    raise OSError("cannot find its disk; the kernel needs virtio_blk")


def set_aside() -> None:
    """Unmount all 9p shares or none. Processes are held, lest one write to a mount point."""
    from ..saving.holders import name_holder

    shares = [row for row in mounted() if row[2] == "9p"]
    for index, (row, fields) in enumerate(zip(shares, _details("9p"), strict=False)):
        whole = next((other[1] for other in shares[:index] if other[0] == row[0]), "")
        if whole.startswith(HIDDEN):  # a service's single file
            shares[index] = [whole + _unescaped(fields[3]), row[1], _BOUND, ""]
        elif whole or fields[3] != "/":
            raise OSError(f"the mount {row[1]} is a bind mount of a share. Unmount it first")
    if shares:
        freezer.freeze()
    write(_SET_ASIDE, json.dumps(shares))
    for _, path, *_ in reversed(shares):
        if error_text := run("umount", path):
            holder = name_holder(path)
            put_back()
            if "busy" in error_text:
                cause = f", as {holder}" if holder else ""
                raise faults.Fault(faults.BUSY, f"the mount {path} is busy{cause}")
            raise OSError(f"the mount {path} cannot be unmounted ({error_text})")


def put_back() -> None:
    from .. import libc

    present = [row[:3] for row in mounted()]
    with ExitStack() as steps:  # in reverse order, and each even if the one before fails
        steps.callback(freezer.thaw)
        steps.callback(write, _SET_ASIDE, "")
        for tag, path, kind, options in reversed(json.loads(read(_SET_ASIDE) or "[]")):
            if kind == _BOUND and not any(row[1:] == [path, "9p"] for row in present):
                steps.callback(_or_seal, path, partial(libc.mount, tag, path, flags=libc.BIND))
            elif kind != _BOUND and [tag, path, kind] not in present:
                options = ",".join(map(_as_given, options.split(",")))
                steps.callback(_or_seal, path, partial(_mount, tag, path, kind, options))


def _or_seal(path: str, mount: Callable[[], None]) -> None:
    """If it cannot be mounted, make the mount point read-only, so that no write is lost there."""
    from .. import libc

    try:
        mount()
    except OSError as error:
        with suppress(OSError):  # it lies within another that has failed
            libc.mount(path, path, flags=libc.BIND)
            libc.set_read_only(path)
        raise OSError(f"{error}. Its place is read-only until the VM is reset") from None


def _as_given(option: str) -> str:
    name, _, value = option.partition("=")
    mode = _CACHE_MODES.get(value.removeprefix("0x"))
    return f"cache={mode}" if name == "cache" and mode else option


def _mount(tag: str, path: str, kind: str, options: str) -> None:
    from .. import libc

    global _uses_virtiofs
    _uses_virtiofs |= kind == "virtiofs"
    missing = os.path.realpath(path)
    while not os.path.exists(missing):
        made.append(missing)
        missing = os.path.dirname(missing)
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the mount point {path}: {error.strerror}") from None
    words = options.split(",")
    flags = sum(FLAGS.get(word, 0) for word in words)
    try:
        libc.mount(tag, path, kind, flags, ",".join(it for it in words if it not in FLAGS))
    except OSError as error:
        if kind not in read("/proc/filesystems").split():
            code = faults.FAILED if kind == "ext4" else faults.NO_DRIVER
            raise faults.Fault(
                code, f"cannot mount {path}: this kernel has no {kind} file system"
            ) from None
        raise OSError(f"cannot mount {path}: {error.strerror}") from None
