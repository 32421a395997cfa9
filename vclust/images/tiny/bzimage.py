"""What can be learnt from an x86 kernel file."""

import bz2
import lzma
import mmap
import re
import struct
import zlib

from ...model.errors import VclustError
from ...system.zstd import zstd

_ELF = b"\x7fELF"
# The header of the ELF note that gives the PVH entry point: type 18, named Xen.
_PVH_NOTE = re.compile(rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0")


def is_kernel(image: bytes | mmap.mmap) -> bool:
    if image[:4] == _ELF:
        return bool(_PVH_NOTE.search(image))
    return image[0x202:0x206] == b"HdrS" and len(image) > 0x250


def _payload(image: bytes | mmap.mmap) -> slice:
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = 512 * ((image[0x1F1] or 4) + 1) + offset
    return slice(start, start + length)


def is_whole(image: bytes | mmap.mmap) -> bool:
    return image[:4] == _ELF or bool(_payload(image).stop <= len(image))


def version(image: bytes | mmap.mmap) -> bytes:
    """The release, the builder, and the build's number and time, from a bzImage's header."""
    start = 0x200 + int.from_bytes(image[0x20E:0x210], "little")
    return image[start : start + 256].partition(b"\0")[0]


def release(image: bytes | mmap.mmap) -> str:
    """What `uname -r` will say, or an empty string."""
    if image[:4] == _ELF:
        match = re.search(rb"Linux version ([0-9][\w.+~-]*) ", image)
    else:
        match = re.match(rb"([0-9][\w.+~-]*)", version(image))
    return match[1].decode() if match else ""


def decompress(data: bytes) -> bytes:
    """Undo any compression that kernels and modules come in. Trailing bytes are ignored."""
    try:
        if data.startswith(b"\xfd7zXZ"):
            return lzma.LZMADecompressor().decompress(data)
        if data.startswith(b"\x1f\x8b"):
            return zlib.decompressobj(31).decompress(data)
        if data.startswith(b"BZh"):
            return bz2.BZ2Decompressor().decompress(data)
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            decompressor = zstd.ZstdDecompressor()
            data = decompressor.decompress(data)
            if not decompressor.eof:
                raise zstd.ZstdError("zstd cannot read it to its end")
    except (lzma.LZMAError, zlib.error, zstd.ZstdError, OSError) as error:
        raise VclustError(f"damaged compressed data: {error}.") from None
    return data


def fastest_form(image: bytes) -> bytes:
    """The kernel uncompressed, if QEMU can boot that. It halves the time of an emulated boot."""
    if image[:4] == _ELF:
        return image
    payload = image[_payload(image)]
    try:
        # Every format but gzip has the size appended to it.
        inner = decompress(payload if payload.startswith(b"\x1f\x8b") else payload[:-4])
    except VclustError:
        return image
    whole = len(inner) == int.from_bytes(payload[-4:], "little")
    return inner if whole and inner.startswith(_ELF) and is_kernel(inner) else image
