"""Opens the tap devices that the setup helper has made for this user."""

import fcntl
import os
import struct

from ..model.errors import VclustError, os_errors_as

_TUNSETIFF = 0x400454CA
# With no virtio header, a guest sees the same card as on a socket, so one warm image serves both.
_TAP_WITHOUT_HEADERS = 0x1002


def open_tap(name: str) -> int:
    with os_errors_as(VclustError, "cannot open /dev/net/tun", "Ask an admin to give it mode 666."):
        fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADERS))
    except OSError as error:
        os.close(fd)
        raise VclustError(f"cannot attach to the tap {name}: {error.strerror}.") from None
    return fd
