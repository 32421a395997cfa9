"""The disk from which cloud-init's NoCloud source learns of its VM. It holds no key."""

import json
import os
from collections.abc import Sequence
from email.mime.application import MIMEApplication
from email.mime.multipart import MIMEMultipart
from pathlib import Path

from ...guest.setup.machine import hostname
from ...guest.setup.network import BLANK, NAT_ADDRESS, NAT_PREFIX, NAT_RESOLVER, mac
from ...images.iso import Iso
from ...model.stack.roster import Link
from ...system.files import digest
from ..devices import NAT_MAC, Card, NatCard
from ..spec import VmSpec
from .cloud_init import CloudInitBoot
from .user_data import GZIP, MIME_BEGINNINGS

Links = Sequence[tuple[Link, int]]  # each with its MTU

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


def write_seed(path: Path, spec: VmSpec, boot: CloudInitBoot, links: Links) -> None:
    rank, user_data = spec.all(Card)[0].mac_rank, boot.user_data.content
    # A clone has its warm image's id, or cloud-init would begin anew when it reboots.
    lasting = digest(list(map(os.path.basename, boot.layers)), user_data)
    fresh = lasting if rank == BLANK else os.urandom(8).hex()
    identity = {"instance-id": boot.instance_id or f"vclust-{fresh}"}
    identity["local-hostname"] = hostname(rank)
    iso = Iso("cidata")
    iso.add_file("meta-data", json.dumps(identity).encode(), 0o400)
    iso.add_file("network-config", _network_config(spec, rank, links).encode(), 0o400)
    iso.add_file("user-data", merged_user_data(user_data.encode("latin-1")), 0o400)
    iso.write(path)


def _network_config(spec: VmSpec, rank: int, links: Links) -> str:
    """The guest's cards. A warm image has no private one, lest a clone get its address back."""
    nat = spec.all(NatCard)[0]
    way_out = {"type": "dhcp4", **({"dns_nameservers": [NAT_RESOLVER]} if nat.wanted else {})}
    if nat.kind == "unplugged":  # the guest would wait minutes for DHCP
        way_out = {"type": "static", "address": f"{NAT_ADDRESS}/{NAT_PREFIX}"}
    outside = {"name": "nat0", "mac_address": NAT_MAC, "subnets": [way_out]}
    cards: list[object] = [{"type": "physical", **outside}]
    for card, (link, mtu) in enumerate(links):
        subnet = {"type": "static", "address": f"{link.address}/{link.prefix}"}
        own = {"name": f"eth{card}", "mac_address": mac(rank, card).hex(":")}
        cards.append({"type": "physical", **own, "mtu": mtu, "subnets": [subnet]})
    return json.dumps({"version": 1, "config": cards})


def merged_user_data(users: bytes) -> bytes:
    """One MIME message with vclust's parts, and then the user's data."""
    boundary = b"vclust-" + os.urandom(8).hex().encode()
    whole = MIMEMultipart(boundary=boundary.decode())
    whole.attach(_part("text/cloud-boothook", "vclust-agent", _BOOTHOOK.encode()))
    whole.attach(_part("text/cloud-config", "vclust-defaults", _DEFAULTS.encode()))
    if users.decode("latin-1").lower().startswith(MIME_BEGINNINGS):
        # The user's message is the last part, byte for byte. Parsing it would change its lines.
        ours, closing, _ = whole.as_bytes().rpartition(b"\n--%s--" % boundary)
        return b"%s\n--%s\n%s%s\n" % (ours, boundary, users, closing)
    if users:  # cloud-init tells the kind of plain text by its first line
        kind = "application/x-gzip" if users.startswith(GZIP) else "text/plain"
        whole.attach(_part(kind, "user-data", users))
    return whole.as_bytes()


def _part(kind: str, name: str, content: bytes) -> MIMEApplication:
    part = MIMEApplication(content, charset="utf-8")
    part.set_type(kind)
    part.add_header("Content-Disposition", "attachment", filename=name)
    return part
