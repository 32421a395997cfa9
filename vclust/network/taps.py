"""Opens the tap devices that the setup helper has made for this user, and counts their traffic."""

import os

from ..model.errors import VclustError, os_errors_as
from .tap_pair import MULTI_QUEUE, WITH_HEADERS, attach

VHOST = "/dev/vhost-net"
# A tap outlasts its QEMUs. These are its counters when the latest got it.
_at_opening: dict[str, tuple[int, int]] = {}


def has_vhost() -> bool:
    """Whether this user can have the kernel move a card's frames. Opening it loads the module."""
    try:
        os.close(open_vhost())
    except VclustError:
        return False
    return True


def open_vhost() -> int:
    with os_errors_as(VclustError, f"cannot open {VHOST}"):
        return os.open(VHOST, os.O_RDWR)


def open_tap(name: str, has_offloads: bool) -> int:
    """Open a rank's tap. Without offloads, its guest sees the same card as on a socket."""
    fd = _attached(name, WITH_HEADERS if has_offloads else 0)
    _at_opening[name] = _counters().get(name, (0, 0)) if name in _at_opening else (0, 0)
    return fd


def open_spare_tap(name: str) -> int:
    """The tap that leads nowhere. Any number of warm images can boot on it at once."""
    return _attached(name, WITH_HEADERS | MULTI_QUEUE)


def _attached(name: str, flags: int) -> int:
    with os_errors_as(VclustError, "cannot open /dev/net/tun", "Ask an admin to give it mode 666."):
        fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        attach(fd, name, flags)
    except OSError as error:
        os.close(fd)
        raise VclustError(f"cannot attach to the tap {name}: {error.strerror}.") from None
    return fd


def traffic() -> dict[str, tuple[int, int]]:
    """The bytes that each tap's latest QEMU has received and sent."""
    before, now = _at_opening.copy(), _counters()
    return {
        it: (now[it][0] - before[it][0], now[it][1] - before[it][1]) for it in before if it in now
    }


def _counters() -> dict[str, tuple[int, int]]:
    """The bytes sent and received on each interface. What the host sends, a guest receives."""
    import psutil

    found = psutil.net_io_counters(pernic=True, nowrap=False)
    return {name: (it.bytes_sent, it.bytes_recv) for name, it in found.items()}
