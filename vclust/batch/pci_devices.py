"""The PCI devices that a request's resource set gives to each of its VMs."""

import re
from collections import Counter

from ..config.files import read_text
from ..config.site_networks import RESOURCES_FILE, Pool
from ..model.errors import UsageError
from ..model.placement import Placement
from ..model.request import Request
from ..privileged.messages import DeviceDemand

_OTHER_SET = "Choose a set without devices, with --resource-set."


def pools_for(request: Request) -> dict[str, Pool]:
    """By their kind. Only for a site whose helper can lend them."""
    if not any(template.is_vm for template in request.catalogue):
        return {}
    # Most sites have none, and parsing the file would slow each start.
    if not re.search(rb"^[^#\n]*devices", read_text(RESOURCES_FILE) or b"", re.MULTILINE):
        return {}
    from ..config.networks import load_resources

    return load_resources(request.resource_set or "").devices


def check(request: Request) -> None:
    """Refuse what cannot go together with the devices, if there are any."""
    if not (kinds := ", ".join(pools_for(request))):
        return
    name = f"resource set {request.resource_set}" if request.resource_set else "default set"
    devices = f"the PCI devices ({kinds}) of the {name}"
    if request.ckpt:
        raise UsageError(f"--ckpt cannot save VMs that have {devices}.", _OTHER_SET)
    if request.restore is not None:
        raise UsageError(f"a checkpoint's VMs cannot be given {devices}.", _OTHER_SET)


def demand_for(request: Request, placement: Placement) -> DeviceDemand | None:
    """What to ask of the helper."""
    if not pools_for(request):
        return None
    vms = [slot for slot in placement.slots if slot.is_vm]
    on_host = Counter(slot.host for slot in vms)
    counts = [on_host[host] for host in placement.hosts]
    counts = counts[:1] if len(set(counts)) == 1 else counts
    return DeviceDemand(request.resource_set or "", counts, max(slot.memory for slot in vms))
