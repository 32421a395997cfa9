"""Fits a VM to what a site's helper has given it: taps, and PCI devices."""

from collections.abc import Sequence

from ...network.offloads import with_offloads
from ...vm.layout import with_host_devices
from ...vm.qemu.binary import Qemu
from ...vm.spec import VmSpec
from ..rank import Node


def with_site_devices(
    node: Node, rank: int, spec: VmSpec, qemu: Qemu, groups: Sequence[Sequence[str]]
) -> VmSpec:
    """The spec with its taps and PCI devices.

    `groups` are the addresses in each IOMMU group that has been lent for it.
    """
    links = node.roster.members[rank].links if node.networks else ()
    on_taps = {card for card, link in enumerate(links) if link.number < len(node.networks)}
    spec = with_offloads(spec, qemu, on_taps, is_saved=bool(node.plan.saved))
    return with_host_devices(spec, qemu, groups)
