"""The PCI devices that a request's resource set gives to each of its VMs."""

from collections import Counter

from ..config.cache import read_cached
from ..config.site_networks import RESOURCES_FILE, Pool
from ..model.errors import UsageError
from ..model.hosts.placement import Placement
from ..model.request import Request
from ..privileged.messages import DeviceDemand
from ..system.directories import xdg

_OTHER_SET = "Choose a set without devices, with --resource-set."


def pools_for(request: Request) -> dict[str, Pool]:
    """The request's pools of devices, by kind. Only for a site whose helper can lend them."""
    if not any(it.is_vm for it in request.catalogue):
        return {}
    name, cache = request.resource_set or "", xdg("XDG_CACHE_HOME", ".cache") / "site-devices.json"
    pools = read_cached(RESOURCES_FILE, cache, lambda *_: _read_pools(name), dict[str, Pool], name)
    return pools or {}


def _read_pools(name: str) -> dict[str, Pool]:
    """At a site that lists no device, a set's name matters only for its networks."""
    from ..config.networks import load_resources, load_sets

    directory = RESOURCES_FILE.parent
    has_any = any(it.devices for it in load_sets(directory).values())
    return load_resources(name, directory).devices if has_any else {}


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
