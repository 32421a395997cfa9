"""A VM's addresses, and its network cards: the cluster's, and the one that leads outside."""

import _socket
import errno
import fcntl
import os
import struct
from contextlib import closing, suppress

from ..files import read, write

NETWORK = (10 << 24) | (200 << 16)  # 10.200.0.0/16 in every cluster, then 10.201.0.0/16 and so on
BLANK = 65_100  # the rank of a VM that is booted to be cloned
# QEMU's user network has these, and passt is given the same.
NAT_ADDRESS, NAT_PREFIX, NAT_GATEWAY = "10.0.2.15", 24, "10.0.2.2"
NAT_RESOLVER = "10.0.2.3"  # leads to the host's, which may be on its loopback

_SIOCADDRT = 0x890B
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_SIOCSIFMTU = 0x8922
_SIOCSIFNAME = 0x8923
_SIOCSIFHWADDR = 0x8924
_SIOCGIFHWADDR = 0x8927
_UP_BROADCAST_MULTICAST = 0x1003
_UP_THROUGH_GATEWAY = 0x3


def address(rank: int, card: int = 0) -> str:
    return ".".join(map(str, mac(rank, card)[2:]))


def mac(rank: int, card: int = 0) -> bytes:
    return b"\x52\x54" + (NETWORK + (card << 16) + rank + 1).to_bytes(4)


def _cards() -> dict[str, str]:
    """The hardware address of each network card, by its name."""
    return {
        name: read(f"/sys/class/net/{name}/address").strip()
        for name in os.listdir("/sys/class/net")
        if os.path.exists(f"/sys/class/net/{name}/device")
    }


def blank_cards() -> dict[str, str]:
    """The cards of a warm image that its clones will put on the cluster's networks."""
    cards = _cards()
    blank = [mac(BLANK, card).hex(":") for card in range(len(cards))]
    return {name: present for name, present in cards.items() if present in blank}


def _interface(control: int, rank: int, card: int) -> tuple[bytes, bool]:
    """A card's name, and whether it has the rank's hardware address yet."""
    own, blank = mac(rank, card), mac(BLANK, card)
    with suppress(OSError):  # its usual name saves a clone the search
        answer = fcntl.ioctl(control, _SIOCGIFHWADDR, struct.pack("16s24s", b"eth%d" % card, b""))
        if answer[18:24] == blank:
            return b"eth%d" % card, False
    for name, present in _cards().items():
        if present in (own.hex(":"), blank.hex(":")):
            return os.fsencode(name), present == own.hex(":")
    raise OSError(errno.ENODEV, "no such device")


def _rename(control: int, name: bytes, wanted: bytes) -> bytes:
    """Return the name that the card has now. It keeps its own if another card has the new one."""
    if name == wanted or os.path.exists(b"/sys/class/net/" + wanted):
        return name
    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16s24x", name))
    fcntl.ioctl(control, _SIOCSIFNAME, struct.pack("16s24s", name, wanted))
    return wanted


def _internet(value: bytes) -> bytes:
    return struct.pack("H2x4s8x", _socket.AF_INET, value)


def _bringing_up(own: str, prefix: int) -> list[tuple[int, bytes]]:
    netmask = (2**32 - 2 ** (32 - prefix)).to_bytes(4)
    return [
        (_SIOCSIFADDR, _internet(_socket.inet_aton(own))),
        (_SIOCSIFNETMASK, _internet(netmask)),
        (_SIOCSIFFLAGS, struct.pack("H", _UP_BROADCAST_MULTICAST)),
    ]


def _apply(control: int, name: bytes, steps: list[tuple[int, bytes]]) -> None:
    for request, value in steps:
        fcntl.ioctl(control, request, struct.pack("16s24s", name, value))


def join(
    rank: int, vm_count: int, card: int, mtu: int, place: tuple[str, int], is_restored: bool
) -> None:
    """Put a card on one of the cluster's networks, at that address and prefix."""
    control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        name, is_own = _interface(control.fileno(), rank, card)
        steps = [(_SIOCSIFMTU, struct.pack("i", mtu))]
        if not is_restored:
            name = _rename(control.fileno(), name, b"eth%d" % card)
            if not is_own:
                steps.append((_SIOCSIFHWADDR, struct.pack("H", 1) + mac(rank, card)))
            steps += _bringing_up(*place)
        _apply(control.fileno(), name, steps)
        # With three tries, a packet is dropped if a peer on a busy host takes 3 s to answer ARP.
        with suppress(OSError):
            tries = min(max(vm_count, 10), 60)
            write(f"/proc/sys/net/ipv4/neigh/{os.fsdecode(name)}/mcast_solicit", str(tries))
    except OSError as error:
        if not is_restored:  # else the guest has changed its card, as it may
            raise OSError(
                f"cannot set up network card {card}: {error.strerror}; the kernel needs its "
                "driver, by default virtio_net"
            ) from None
    finally:
        control.close()


def set_up_nat(resolver: str) -> None:
    """Give nat0 its address, route and resolver, in a guest that has no DHCP client."""
    with closing(_socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)) as control:
        _apply(control.fileno(), b"nat0", _bringing_up(NAT_ADDRESS, NAT_PREFIX))
        anywhere, gateway = _internet(bytes(4)), _internet(_socket.inet_aton(NAT_GATEWAY))
        route = struct.pack("8x16s16s16sH62x", anywhere, gateway, anywhere, _UP_THROUGH_GATEWAY)
        fcntl.ioctl(control.fileno(), _SIOCADDRT, route)
    write("/etc/resolv.conf", resolver)
