"""Mounts the image that is being built. Between steps it is not mounted, and so always clean."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import libc
from ..files import read
from ..programs import run
from ..setup import mounts
from .trees import resolve

ROOT = "/mnt"
_DISK, _LOOP = "/dev/vda", "/dev/loop0"
_LOOP_SET_FD, _LOOP_SET_DIRECT_IO = 0x4C00, 0x4C08
_ROOT_KINDS = (
    ("ext4", ""),
    ("xfs", ""),
    *(("btrfs", it) for it in ("", "subvol=root", "subvol=@")),
)
_SECTOR = 512


@contextmanager
def mounted(is_cloud: bool) -> Iterator[None]:
    with ExitStack() as undo:
        if is_cloud:
            _mount_cloud_root()
        else:
            mounts.mount_disk(_wiping_device(), ROOT)
        undo.callback(_release, ROOT)
        with suppress(OSError):  # what a step deletes then takes no room in the image
            libc.mount("", ROOT, flags=libc.REMOUNT | libc.NO_ACCESS_TIMES, options="discard")
        for device, path, kind, options in _other_partitions() if is_cloud else ():
            place = ROOT + resolve(ROOT, path)
            libc.mount(device, place, kind, libc.NO_ACCESS_TIMES, options)
            undo.callback(_release, place)
        yield


@contextmanager
def entered(directory: str = ROOT) -> Iterator[None]:
    """Make that directory the root for a block, which can then import no module."""
    outside = os.open("/", os.O_PATH)
    os.chroot(directory)
    os.chdir("/")
    try:
        yield
    finally:
        os.fchdir(outside)
        os.chroot(".")
        os.close(outside)


def _release(path: str) -> None:
    libc.sync(path)  # a loop device of the step's may keep the file system alive
    libc.unmount(path)


def _wiping_device() -> str:
    """The disk, behind a loop device, which writes zeros where the file system discards.

    QEMU alone ignores a discard of less than a cluster. A key that a step has written and deleted
    would then stay in the image.
    """
    if not os.path.exists("/sys/block/loop0/loop"):
        run("modprobe", "loop")
        if not os.path.exists(_LOOP):
            return _DISK
        with open(_LOOP, "r+b", 0) as loop, open(_DISK, "r+b", 0) as disk:
            fcntl.ioctl(loop, _LOOP_SET_FD, disk.fileno())
            with suppress(OSError):
                fcntl.ioctl(loop, _LOOP_SET_DIRECT_IO, 1)
    return _LOOP


def _partitions() -> list[str]:
    return sorted(f"/dev/{it}" for it in os.listdir("/sys/block/vda") if it.startswith("vda"))


def _mount_cloud_root() -> None:
    for device in _partitions() or [_DISK]:
        for kind, options in _ROOT_KINDS:
            with suppress(OSError):
                libc.mount(device, ROOT, kind, options=options)
                if os.path.isdir(f"{ROOT}/etc") and os.path.isdir(f"{ROOT}/usr"):
                    return
                libc.unmount(ROOT)
    raise OSError("no partition of the image has a root of ext4, XFS or Btrfs")


def _other_partitions() -> list[tuple[str, str, str, str]]:
    """What its fstab mounts from this disk, such as /boot: device, path, type and options."""
    found = []
    for line in read(ROOT + resolve(ROOT, "/etc/fstab")).split("\n"):
        source, path, kind, options, *_ = *line.split(), "", "", "", ""
        is_wanted = path.startswith("/") and path != "/" and "noauto" not in options
        if is_wanted and (device := _device(source.replace('"', ""))):
            kept = ",".join(it for it in options.split(",") if it.startswith("subvol"))
            found.append((device, path, "vfat" if "/efi" in path else kind, kept))
    return sorted(found, key=lambda row: row[1])


def _device(source: str) -> str:
    key, _, value = source.partition("=")
    if key == "PARTUUID":
        return next((it for it in _partitions() if _partition_id(it) == value.lower()), "")
    if key in ("UUID", "LABEL") and not run("sh", "-c", 'findfs "$0" >/run/found', source):
        return read("/run/found").strip()
    return next((it for it in _partitions() if source in (it, it.replace("vda", "sda"))), "")


def _partition_id(device: str) -> str:
    number = int(device.removeprefix(_DISK))
    with open(_DISK, "rb") as disk:
        head = disk.read(2 * _SECTOR)
        if not head.startswith(b"EFI PART", _SECTOR):
            return f"{struct.unpack_from('<I', head, 440)[0]:08x}-{number:02x}"
        table, _, size = struct.unpack_from("<QII", head, _SECTOR + 72)
        disk.seek(table * _SECTOR + (number - 1) * size + 16)
        first, second, third, fourth, last = struct.unpack("<IHH2s6s", disk.read(16))
    return f"{first:08x}-{second:04x}-{third:04x}-{fourth.hex()}-{last.hex()}"
