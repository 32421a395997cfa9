"""Ethernet frames as QEMU sends them, each with its length before it. A run is several in a row."""

from collections.abc import Iterator

LENGTH = 4
ETHERNET_HEADER = 14
MAX_FRAME = 68 << 10
_ARP, _IPV6, _ICMPV6 = b"\x08\x06", b"\x86\xdd", b"\x3a"
_SOLICITATION, _ADVERTISEMENT = b"\x87", b"\x88"


def frames_in(run: bytes) -> Iterator[bytes]:
    """Each frame, with its length."""
    start = 0
    while start < len(run):
        end = start + LENGTH + int.from_bytes(run[start : start + LENGTH])
        yield run[start:end]
        start = end


def is_for_group(frame: bytes) -> bool:
    return bool(frame[LENGTH] & 1)


def resolves_address(frame: bytes) -> bool:
    """Whether it is ARP, or IPv6's neighbour discovery."""
    kind = frame[16:18]
    if kind == _IPV6:
        return frame[24:25] == _ICMPV6 and frame[58:59] in (_SOLICITATION, _ADVERTISEMENT)
    return kind == _ARP
