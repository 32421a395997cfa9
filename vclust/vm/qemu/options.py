"""The pieces of QEMU's command line that boot methods and devices share."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

Option = tuple[str, str]
Options = Iterator[Option]

TOP_LAYER = "layer0"  # QEMU's name for the last read-only layer of a VM's disk


def block_node(
    name: str,
    path: str,
    cache: str | None,
    below: str | None = None,
    kind: str = "qcow2",
    is_locked: bool = False,
) -> dict[str, Any]:
    """Describe a disk file to QEMU. With no `cache`, it is read-only."""
    modes = {"direct": cache in ("none", "directsync"), "no-flush": cache == "unsafe"}
    protocol = "host_device" if path.startswith("/dev/") and "/shm/" not in path else "file"
    locking = "on" if is_locked else "off"
    return {
        "node-name": name,
        "driver": kind,
        "read-only": not cache,
        "discard": "unmap" if cache else "ignore",
        "cache": modes,
        "file": {"driver": protocol, "filename": path, "locking": locking, "cache": modes},
    } | ({"backing": below} if kind == "qcow2" else {})


def blockdev(node: object) -> Option:
    return "-blockdev", json.dumps(node, ensure_ascii=False)


def layer_nodes(layers: Sequence[str]) -> Options:
    """The read-only layers of a VM's disk, which are given from the base up."""
    below = None
    for depth, layer in reversed(list(enumerate(reversed(layers)))):
        yield blockdev(block_node(f"layer{depth}", layer, None, below))
        below = f"layer{depth}"
