"""A program that makes two bridged taps in its own network namespace, and sends them to its stdin.

The first has virtio's headers. The kernel cuts up and checksums what it forwards to the second.
The namespace lasts for as long as they are open. Standard library only.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

TUNSETIFF = 0x400454CA
TAP, WITH_HEADERS, MULTI_QUEUE = 0x1002, 0x4000, 0x100


def attach(fd: int, name: str, flags: int) -> None:
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP | flags))


def main() -> None:
    fds, lines = [], ["link add bridge0 type bridge mcast_snooping 0"]
    for name, flags in (("card", WITH_HEADERS), ("switch", 0)):
        fds.append(os.open("/dev/net/tun", os.O_RDWR))
        attach(fds[-1], name, flags)
        lines.append(f"link set {name} master bridge0 mtu 65000")
    for name in ("card", "switch", "bridge0"):  # with no address, so that they send nothing
        if os.path.exists("/proc/sys/net/ipv6"):
            lines.append(f"link set {name} addrgenmode none")
        lines.append(f"link set {name} up")
    env = {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, env=env, check=True)
    socket.send_fds(socket.socket(fileno=0), [b"!"], fds)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
