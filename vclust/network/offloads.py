"""Chooses the offloads of a VM's cards, and finds a tap for a saved card that needs one.

A guest's driver keeps the features that it was offered. QEMU offers offloads only on a tap, and
fewer other features with vhost-net than without. So a saved card may lose vhost-net, but can
neither gain it nor lose its offloads.
"""

import socket
from collections.abc import Container

from msgspec.structs import replace

from ..model.errors import UsageError, VclustError, os_errors_as
from ..system import spawn
from ..vm.devices import Card
from ..vm.qemu.binary import Qemu
from ..vm.spec import VmSpec
from .taps import has_vhost

# These would tie a checkpoint to hosts with Linux 6.2. QEMU has them from 8.2.
_UDP_SEGMENTATION = ("host_uso", "guest_uso4", "guest_uso6")
_ADAPTER_SECONDS = 60


def with_offloads(spec: VmSpec, qemu: Qemu, on_taps: Container[int], is_saved: bool) -> VmSpec:
    """The spec as this host can serve it. `on_taps` are those of its cards on a site's networks."""

    def fitted(card: Card) -> Card:
        is_on_tap = card.network in on_taps
        if is_saved:
            return replace(card, uses_vhost=card.uses_vhost and is_on_tap and has_vhost())
        if not is_on_tap or card.model not in ("virtio-net", "virtio-net-pci"):
            return card
        without = _UDP_SEGMENTATION if qemu.release >= (8, 2) else ()
        return replace(card, has_offloads=True, uses_vhost=has_vhost(), without=without)

    return spec.with_each(Card, fitted)


def open_adapter() -> tuple[int, int]:
    """Two joined taps: one for a card with offloads, and one that carries its frames complete."""
    ours, theirs = socket.socketpair()
    argv = ["unshare", "--map-root-user", "--net", *spawn.light_module("vclust.network.tap_pair")]
    with ours, theirs:
        with os_errors_as(VclustError, "cannot run unshare"):
            child = spawn.start(
                argv, stdin=theirs.fileno(), stderr=spawn.PIPE, env=spawn.essential_environment()
            )
        errors = spawn.collect(child, "the making of a tap in a namespace", _ADAPTER_SECONDS)[1]
        if child.returncode:
            raise UsageError(
                "it was saved on a site's network, so its card needs a tap, and this host lets no "
                f"user make one in a namespace{spawn.excerpt(errors, 1)}",
                "Restore it on one of the site's networks, with --resource-set.",
            )
        for_card, for_switch = socket.recv_fds(ours, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]
    return for_card, for_switch
