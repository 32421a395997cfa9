"""Frames as guests send them, and the layout of a network."""

import socket

from vclust.guest.setup.network import address, mac
from vclust.model.hosts.placement import Placement, Slot
from vclust.model.stack.roster import Link, Member, Roster
from vclust.network.layout import Layout

ARP_REQUEST, ARP_REPLY = 1, 2
EVERYONE = b"\xff" * 6


def layout_of(hosts):
    """`hosts` has each rank's."""
    members = (Member("tiny", (), (Link("default", 0, address(it)),)) for it in range(len(hosts)))
    placement = Placement(Slot("tiny", host, 1, 0, ()) for host in hosts)
    return Layout(Roster(tuple(members)), placement, 0)


def ethernet(destination, source, kind, content):
    whole = (destination + source + kind.to_bytes(2) + content).ljust(60, b"\0")
    return len(whole).to_bytes(4) + whole


def packet(sender, receiver, content=b""):
    return ethernet(mac(receiver), mac(sender), 0x0800, content)


def solicitation(sender):
    """A multicast to IPv6's routers."""
    return ethernet(b"\x33\x33\0\0\0\2", mac(sender), 0x86DD, b"")


def arp(operation, sender, target, as_rank=None):
    """With `as_rank`, the sender uses that rank's IP address."""
    own, wanted = (socket.inet_aton(address(it)) for it in (as_rank or sender, target))
    destination = EVERYONE if operation == ARP_REQUEST else mac(target)
    content = b"\0\1\x08\0\6\4" + operation.to_bytes(2) + mac(sender) + own + bytes(6) + wanted
    return ethernet(destination, mac(sender), 0x0806, content)
