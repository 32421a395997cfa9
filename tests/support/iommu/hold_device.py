"""Takes a device through VFIO, as QEMU would, and keeps only its descriptor until stdin ends."""

import fcntl
import os
import struct
import sys

SET_IOMMU, SET_CONTAINER, GET_DEVICE, TYPE1 = 0x3B66, 0x3B68, 0x3B6A, 1

if __name__ == "__main__":
    container, group = (os.open(path, os.O_RDWR) for path in ("/dev/vfio/vfio", sys.argv[1]))
    fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
    fcntl.ioctl(container, SET_IOMMU, TYPE1)
    fcntl.ioctl(group, GET_DEVICE, bytearray(sys.argv[2].encode() + b"\0"))
    os.close(group)
    os.close(container)
    os.write(1, b"ready\n")
    sys.stdin.read()
