"""Opens the tap devices that the setup helper has made for this user, and counts their traffic."""

import fcntl
import os
import struct

from ..model.errors import VclustError, os_errors_as

_TUNSETIFF = 0x400454CA
# With no virtio header, a guest sees the same card as on a socket, so one warm image serves both.
_TAP_WITHOUT_HEADERS = 0x1002
# A tap outlasts its QEMUs. These are its counters when the latest got it.
_at_opening: dict[str, tuple[int, int]] = {}


def open_tap(name: str) -> int:
    with os_errors_as(VclustError, "cannot open /dev/net/tun", "Ask an admin to give it mode 666."):
        fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADERS))
    except OSError as error:
        os.close(fd)
        raise VclustError(f"cannot attach to the tap {name}: {error.strerror}.") from None
    _at_opening[name] = _counters().get(name, (0, 0)) if name in _at_opening else (0, 0)
    return fd


def traffic() -> dict[str, tuple[int, int]]:
    """The bytes that each tap's latest QEMU has received and sent."""
    before, now = _at_opening.copy(), _counters()
    return {
        it: (now[it][0] - before[it][0], now[it][1] - before[it][1]) for it in before if it in now
    }


def _counters() -> dict[str, tuple[int, int]]:
    """What the host sends on a tap, its guest receives."""
    import psutil

    found = psutil.net_io_counters(pernic=True, nowrap=False)
    return {name: (it.bytes_sent, it.bytes_recv) for name, it in found.items()}
