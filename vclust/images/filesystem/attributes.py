"""A file's extended attributes, as the one block in which ext4 keeps them."""

import struct
from collections.abc import Iterable, Mapping

BLOCK = 4096
_MAGIC = 0xEA020000
_HEADER, _ENTRY = struct.Struct("<IIII16x"), struct.Struct("<BBHIII")
_ACLS = {b"system.posix_acl_access": 2, b"system.posix_acl_default": 3}
_PREFIXES = {b"user.": 1, b"trusted.": 4, b"security.": 6}
_ACL_TAGS_WITH_ID = (2, 8)  # a named user, a named group


def can_keep(name: bytes) -> bool:
    """Whether it means anything in a guest. Labels and overlays are the builder's host's own."""
    if name == b"security.selinux" or name.startswith(b"trusted.overlay."):
        return False
    return name in _ACLS or (name.startswith((*_PREFIXES,)) and name not in _PREFIXES)


def attribute_block(attributes: Mapping[bytes, bytes]) -> bytes:
    """Raise ValueError if they do not fit, or one is malformed."""
    entries, values, hashes = b"", b"", []
    for index, length, name, value in sorted(map(_stored, attributes, attributes.values())):
        values = _padded(value) + values
        needed = _HEADER.size + len(entries) + _ENTRY.size + len(_padded(name)) + 4 + len(values)
        if length > 255 or needed > BLOCK:
            raise ValueError(f"its extended attributes are past the limit of {BLOCK} bytes")
        words = struct.unpack(f"<{len(_padded(value)) // 4}I", _padded(value))
        hashes.append(_hash(_hash(0, name, 5), words, 16))
        place = BLOCK - len(values) if value else 0
        entries += _padded(_ENTRY.pack(length, index, place, 0, len(value), hashes[-1]) + name)
    header = _HEADER.pack(_MAGIC, 1, 1, _hash(0, hashes, 16))
    return (header + entries).ljust(BLOCK - len(values), b"\0") + values


def _stored(name: bytes, value: bytes) -> tuple[int, int, bytes, bytes]:
    """The number of its name's prefix, the rest with its length, and its value: ext4's order."""
    if name in _ACLS:
        return _ACLS[name], 0, b"", _stored_acl(value)
    prefix, dot, rest = name.partition(b".")
    return _PREFIXES[prefix + dot], len(rest), rest, value


def _stored_acl(value: bytes) -> bytes:
    if len(value) % 8 != 4:
        raise ValueError("its access control list is malformed")
    return struct.pack("<I", 1) + b"".join(
        struct.pack("<HHI", tag, rights, owner)[: 8 if tag in _ACL_TAGS_WITH_ID else 4]
        for tag, rights, owner in struct.iter_unpack("<HHI", value[4:])
    )


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _hash(value: int, numbers: Iterable[int], shift: int) -> int:
    for number in numbers:
        value = (value << shift ^ value >> 32 - shift ^ number) & 0xFFFFFFFF
    return value
