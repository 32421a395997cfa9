"""Disk files, and qemu-img.

No layer names its backing file. A chain is always spelt out, so layers can be linked and moved, and
no file that a user imports or a guest writes can make QEMU open another.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..config.settings import Settings
from ..model.errors import UsageError, VclustError, os_errors_as
from ..model.measure import Measure
from ..model.report import Reporter
from ..programs.catalogue import QEMU_IMG
from ..programs.lookup import find_program
from ..system import spawn

MAX_DISK_SIZE = 64 << 40
QCOW2 = b"QFI\xfb"
_OTHER_DISKS = (b"KDMV", b"vhdxfile", b"conectix", b"<<< ", b"# Disk Descriptor", b"QED\0")
_PACKED = (b"\x1f\x8b\x08", b"\xfd7zXZ", b"BZh", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")
# Where each lies: a boot sector or MBR, GPT with either size of sector, ext, XFS, btrfs, ISO 9660,
# SquashFS, EROFS, F2FS, LUKS and LVM.
_RAW_SIGNS = (
    *((510, b"\x55\xaa"), (512, b"EFI PART"), (4096, b"EFI PART"), (1080, b"\x53\xef")),
    *((0, b"XFSB"), (0x10040, b"_BHRfS_M"), (0x8001, b"CD001"), (0, b"hsqs")),
    *((1024, b"\xe2\xe1\xf5\xe0"), (1024, b"\x10\x20\xf5\xf2"), (0, b"LUKS\xba\xbe")),
    (512, b"LABELONE"),
)
_EXTERNAL_DATA = 4
_ONLY_LEAKS = 3


def find_qemu_img(settings: Settings) -> str:
    return find_program(settings, QEMU_IMG)


def check_size(size: int) -> None:
    if size > MAX_DISK_SIZE:
        raise UsageError(f"the disk is past the limit of {MAX_DISK_SIZE >> 40} TiB.")


def format_of(path: Path | str, stated: str = "") -> str:
    """Return `raw` or `qcow2`. Refuse a file that is not one whole disk."""
    with (
        os_errors_as(UsageError, f"cannot read {path}"),
        open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
    ):
        head = file.read(68 << 10) if file.seekable() else None
    if not head:
        raise UsageError(f"{path} is empty, or is not a file.")
    if stated == "raw":
        return stated
    if head.startswith(QCOW2):
        _check_header(path, head.ljust(80, b"\0"))
        return "qcow2"
    if stated:
        raise UsageError(f"{path} is not in the format qcow2.")
    if head.startswith(_OTHER_DISKS):
        raise UsageError(f"{path} is neither qcow2 nor raw.", "Convert it with `qemu-img convert`.")
    if head.startswith(_PACKED) or head[257:262] == b"ustar":
        raise UsageError(f"{path} is compressed, or an archive.", "Unpack it first.")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise UsageError(f"{path} is a web page.", "Its download may have failed.")
    if not any(head.startswith(sign, place) for place, sign in _RAW_SIGNS):
        raise UsageError(
            f"{path} is no disk: it is not qcow2, and has no partition table, boot sector or file "
            "system.",
            "To take it as a raw disk all the same, add --format raw.",
        )
    return "raw"


def _check_header(path: Path | str, head: bytes) -> None:
    has_data_file = int.from_bytes(head[4:8]) > 2 and head[79] & _EXTERNAL_DATA
    if any(head[8:16]) or has_data_file:
        kind = "an external data file" if has_data_file else "a backing file"
        raise UsageError(
            f"{path} points at {kind}.",
            "If you trust it, make one whole file of it with: qemu-img convert -O qcow2 FILE WHOLE",
        )
    if any(head[32:36]):
        raise UsageError(f"{path} is encrypted.", "Convert it with `qemu-img convert`.")


def chain(layers: Sequence[str], kind: str = "qcow2", is_locked: bool = False) -> str:
    """Name a disk to qemu-img. While that reads a locked one, no QEMU can begin to write it."""
    node: object = None
    for layer in layers:
        protocol = "host_device" if Path(layer).is_block_device() else "file"
        file = {"driver": protocol, "filename": layer, "locking": "on" if is_locked else "off"}
        node = {"driver": kind, "file": file, **({"backing": node} if kind == "qcow2" else {})}
    return "json:" + json.dumps(node)


def virtual_size(qemu_img: str, disk: str) -> int:
    return int(json.loads(spawn.run([qemu_img, "info", "--output=json", disk]))["virtual-size"])


def check_whole(qemu_img: str, path: str) -> None:
    """Refuse a qcow2 file that is cut short, whose missing end QEMU would read as zeros."""
    argv = [qemu_img, "check", "-q", chain([path])]
    with spawn.start(argv, parent_death=spawn.KILL) as child:
        if child.wait() not in (0, _ONLY_LEAKS):
            raise UsageError(f"{path} is damaged or cut short, says `qemu-img check`.")
    extents = _data_extents(qemu_img, chain([path]))
    end = max((it["offset"] + it["length"] for it in extents if "offset" in it), default=0)
    if os.path.isfile(path) and end > os.path.getsize(path):
        raise UsageError(f"{path} is damaged or cut short: it lacks the end of its data.")


def _data_extents(qemu_img: str, disk: str) -> list[dict[str, int]]:
    extents = json.loads(spawn.run([qemu_img, "map", "--output=json", disk], timeout=3600))
    return [it for it in extents if it["data"]]


def convert(
    qemu_img: str, disk: str, target: Path, kind: str, doing: str, reporter: Reporter
) -> None:
    """Copy a disk into one file. There is no deadline, since the time grows with the disk."""
    # qemu-img's percentage is of the data that it has to read, without the disk's holes.
    total = sum(it["length"] for it in _data_extents(qemu_img, disk) if not it["zero"])
    argv = [qemu_img, "convert", "-p", "-O", kind, disk, str(target.absolute())]
    child = spawn.start(argv, stdout=spawn.PIPE, stderr=spawn.MERGED, parent_death=spawn.KILL)
    said = b""
    with child:
        try:
            assert child.stdout
            while piece := os.read(child.stdout.fileno(), 4096):
                said = (said + piece)[-4096:]
                for percent in re.findall(rb"\((\d+\.\d+)/100%\)", piece)[-1:]:
                    reporter.measure(Measure(doing, round(total * float(percent) / 100), total))
            child.wait()
        finally:
            child.kill()
    if child.returncode:
        error_text = spawn.excerpt(re.sub(rb".*/100%\)|json:\{.*\}", b"", said))
        raise VclustError(f"qemu-img {spawn.describe_exit(child.returncode)}{error_text}")


def merge(settings: Settings, layers: Sequence[Path], directory: Path, reporter: Reporter) -> Path:
    """Make one layer of several, in that directory. It is not sealed yet."""
    whole, disk = directory / "whole", chain([*map(str, layers)])
    convert(find_qemu_img(settings), disk, whole, "qcow2", "merging its layers", reporter)
    return whole
