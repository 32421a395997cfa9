"""The disk from which cloud-init's NoCloud source learns of its VM. It holds no key."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...guest.setup.machine import BLANK, address, hostname, mac
from ...images.iso import Iso
from ...system.files import digest
from ..qemu.command_line import NAT_MAC
from ..spec import VmSpec
from .user_data import GZIP, MIME_BEGINNINGS

# A boothook runs at each boot, before all else, and no key of the user's can replace it. A saved
# image may keep this one, so it must work with the runtime of any later release.
_BOOTHOOK = """\
#!/bin/sh
mkdir -p /run/vclust/runtime
[ -e /run/vclust/runtime/start ] ||
    mount -t iso9660 -o ro /dev/disk/by-label/vclust /run/vclust/runtime ||
    mount -t iso9660 -o ro LABEL=vclust /run/vclust/runtime
exec sh /run/vclust/runtime/start
"""
# The agent has seen to these. The user's data comes later, and so wins.
_DEFAULTS = """\
#cloud-config
preserve_hostname: true
manage_etc_hosts: false
ssh_deletekeys: false
ssh_genkeytypes: [ed25519]
"""


def write_seed(path: Path, design: VmSpec, rank: int, mtus: Sequence[int]) -> None:
    # A clone has its snapshot's, or cloud-init would begin anew when it reboots.
    snapshots = digest(list(map(os.path.basename, design.layers)), design.user_data)
    fresh = snapshots if rank == BLANK else os.urandom(8).hex()
    identity = {"instance-id": design.instance_id or f"vclust-{fresh}"}
    identity["local-hostname"] = hostname(rank)
    iso = Iso("cidata")
    iso.add_file("meta-data", json.dumps(identity).encode(), 0o400)
    iso.add_file("network-config", json.dumps(_network(design, rank, mtus)).encode(), 0o400)
    iso.add_file("user-data", merged_user_data(design.user_data.encode("latin-1")), 0o400)
    iso.write(path)


def _network(design: VmSpec, rank: int, mtus: Sequence[int]) -> dict[str, Any]:
    """A snapshot's has no private card, lest the guest give a clone's its old address back."""
    # Both kinds of NAT pass that address on to the host's resolver, which may be on its loopback.
    outside = {"type": "dhcp4"} | ({"dns_nameservers": ["10.0.2.3"]} if design.nat else {})
    cards: list[dict[str, Any]] = [{"name": "nat0", "mac_address": NAT_MAC, "subnets": [outside]}]
    for card, mtu in enumerate(mtus if rank != BLANK else ()):
        subnet = {"type": "static", "address": f"{address(rank, card)}/16"}
        own = {"name": f"eth{card}", "mac_address": mac(rank, card).hex(":")}
        cards.append(own | {"mtu": mtu, "subnets": [subnet]})
    return {"version": 1, "config": [{"type": "physical"} | card for card in cards]}


def merged_user_data(users: bytes) -> bytes:
    boundary = b"vclust-" + os.urandom(8).hex().encode()
    parts = [
        _part("text/cloud-boothook", "vclust-agent", _BOOTHOOK.encode()),
        _part("text/cloud-config", "vclust-defaults", _DEFAULTS.encode()),
    ]
    if users.decode("latin-1").lower().startswith(MIME_BEGINNINGS):
        parts.append(users)
    elif users:  # cloud-init tells the kind of plain text by its first line
        kind = "application/x-gzip" if users.startswith(GZIP) else "text/plain"
        parts.append(_part(kind, "user-data", users))
    header = b'Content-Type: multipart/mixed; boundary="%s"\nMIME-Version: 1.0\n' % boundary
    return (
        header + b"".join(b"\n--%s\n%s" % (boundary, p) for p in parts) + b"\n--%s--\n" % boundary
    )


def _part(kind: str, name: str, content: bytes) -> bytes:
    header = (
        f'Content-Type: {kind}; charset="utf-8"\nContent-Transfer-Encoding: base64\n'
        f'Content-Disposition: attachment; filename="{name}"\n\n'
    )
    return header.encode() + base64.encodebytes(content)
