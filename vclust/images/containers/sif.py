"""Finds the root file system in a SIF file, as Apptainer and Singularity write them."""

import struct

from .root import wrong_architecture
from .streams import Damaged, Part, Refused

_HEADER = struct.Struct("<88xqq24x")  # the number of descriptors, and their place
_DESCRIPTOR = struct.Struct("<i?12xqq168xii2s374x")
_PARTITION, _OCI_INDEX = 0x4004, 0x400A
_SQUASHFS = 1
_PRIMARY, _OVERLAY = 2, 4
_MAX_DESCRIPTORS = 10_000
_ARCHITECTURES = {
    b"01": "386",
    b"02": "amd64",
    b"03": "arm",
    b"04": "arm64",
    b"05": "ppc64",
    b"06": "ppc64le",
    b"11": "s390x",
    b"12": "riscv64",
}
_CONVERT = "Make a directory of it with `apptainer build --sandbox`, and import that."


def is_sif(head: bytes) -> bool:
    return head[32:42] == b"SIF_MAGIC\0"


def root_of(file: Part) -> tuple[Part, str]:
    """Its SquashFS, and its architecture."""
    try:
        with open(file.path, "rb") as source:
            count, place = _HEADER.unpack(source.read(_HEADER.size))
            if not (0 < count <= _MAX_DESCRIPTORS and 0 < place < file.size):
                raise struct.error
            source.seek(place)
            rows = [_DESCRIPTOR.unpack(source.read(_DESCRIPTOR.size)) for _ in range(count)]
    except struct.error:
        raise Damaged("its header is not whole") from None
    partitions = {}
    for kind, is_used, offset, size, file_system, role, architecture in rows:
        if is_used and kind == _OCI_INDEX:
            raise Refused("it is an OCI-SIF", "Import the OCI image that it was made from.")
        if is_used and kind == _PARTITION:
            partitions[role] = Part(file.path, offset, size), file_system, architecture
    if _OVERLAY in partitions:
        raise Refused("it has a writable overlay, whose files would be missing", _CONVERT)
    if _PRIMARY not in partitions:
        raise Refused("it has no root file system")
    part, file_system, code = partitions[_PRIMARY]
    if (architecture := _ARCHITECTURES.get(code, "unknown")) not in ("amd64", "386"):
        raise wrong_architecture(architecture)
    if file_system != _SQUASHFS:
        raise Refused("its root is encrypted, or not SquashFS", _CONVERT)
    if not 0 < part.offset < part.offset + part.size <= file.size:
        raise Damaged("its root file system is not whole")
    return part, architecture
