"""Finding, starting and controlling QEMU."""
