"""What an admin has added: the helper with its sudo rules, and networks across hosts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from ...batch.sudo import call_helper
from ...config.batch import BatchSettings
from ...config.networks import load_networks
from ...config.site_networks import RESOURCES_FILE, Network
from ...model.errors import UsageError, VclustError
from ...model.findings import FAILURE, OK, WARNING, Finding, examine
from ...network.taps import VHOST, has_vhost
from ...privileged.devices import check_filter, find_underlay, has_nft
from ...privileged.messages import Malformed
from ...privileged.requests import VERBS
from ...privileged.trust import BATCH_FILE, Trust
from ...privileged.users import USER_SECRET
from ..init import VXLAN_BY_DEFAULT

_INIT = "As root, run: vclust admin init"
_LEAST_MTU = 1280  # IPv6 needs it


def check_helper(site: BatchSettings) -> Iterator[Finding]:
    if site.setup_helper:
        fix = "As root, make it root's and writable by root alone (chown root, chmod go-w)."
        yield from examine("helper", partial(_helper, site.setup_helper), fix)
    if site.setup_helper and site.type == "local":
        fix = f"As root, add the user to the group {site.sudo_group}." if site.sudo_group else _INIT
        yield from examine("sudo", partial(_sudo, site), fix)
    if site.spank_plugin:
        yield from examine("network", _default_network, "As root, correct that file.", WARNING)


def _helper(path: str) -> str:
    if not os.access(path, os.X_OK):
        raise UsageError(f"{path} is not a program.", _INIT)
    try:
        for place in (path, BATCH_FILE):
            Trust().check(place)
    except UsageError as error:
        raise UsageError(error.message) from None
    return f"only root can change {path} and {BATCH_FILE}"


def _sudo(site: BatchSettings) -> str:
    """Send each verb a malformed request, since `sudo -l` does not show a need for a password."""
    if not os.getuid():
        return "root needs no rule; run this as a user to check theirs"
    for verb in VERBS:
        try:
            with suppress(Malformed):
                call_helper(site, verb, {"doctor": True})
        except VclustError as error:
            raise UsageError(" ".join(error.message.split("\n")[:2])) from None
    return f"you may run the helper's {', '.join(VERBS)}"


def check_networks(site: BatchSettings, mtus: dict[str, int]) -> Iterator[Finding]:
    """Check the site's networks, and note in `mtus` the largest MTU that each can have here."""

    def each() -> Iterator[Finding]:
        if load_networks(None):
            how = "through vhost-net" if has_vhost() else f"in QEMU, as {VHOST} does not open"
            yield Finding("vhost", OK, f"on the site's networks, frames pass {how}")
        for network in load_networks(None):
            check = partial(_network, site, network, mtus)
            yield from examine("mtu", check, "Bring its interface up.")
            status = FAILURE if network in load_networks("") else WARNING
            yield from examine("vxlan", partial(_filter, network), _INIT, status)

    if site.spank_plugin:
        yield from examine("mtu", each, "As root, correct that file.")
    else:
        yield Finding("mtu", OK, "guests' frames travel through TCP, which any MTU suits")


def _filter(network: Network) -> str:
    if not has_nft():
        raise UsageError(f"there is no nft to filter {network.name}.", "As root, install nftables.")
    check_filter(network.port)
    if not USER_SECRET.exists():
        raise UsageError(f"there is no {USER_SECRET}.", f"{_INIT}, and copy that file here.")
    return f"the helper can filter {network.name}"


def _default_network() -> str:
    if load_networks(""):
        raise UsageError(f"the default set of {RESOURCES_FILE} is VXLAN.", VXLAN_BY_DEFAULT)
    return "jobs get the encrypted network, unless they name another"


def _network(site: BatchSettings, network: Network, mtus: dict[str, int]) -> Iterator[Finding]:
    underlay = find_underlay(network.interface, site.endpoints[0])
    mtus[network.name] = underlay.mtu
    detail = f"{network.name} can have an MTU of {underlay.mtu} over {underlay.interface}"
    fix = f"As root, raise the MTU of {underlay.interface}"
    if (network.mtu or 0) > underlay.mtu:
        fix += f" by {(network.mtu or 0) - underlay.mtu}, or lower `mtu` in networks.yaml."
        yield Finding("mtu", FAILURE, f"{detail}, and asks for {network.mtu}", fix)
    elif underlay.mtu < _LEAST_MTU:
        yield Finding("mtu", WARNING, f"{detail}, too little for IPv6", f"{fix}.")
    else:
        yield Finding("mtu", OK, detail)


def compare_networks(hosts: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[str, Finding]]:
    """Warn of hosts whose MTU on a network is below the others', since a cluster gets the least."""
    for host, mtus in hosts.items():
        for name, mtu in mtus.items():
            if mtu < (most := max(other.get(name, 0) for other in hosts.values())):
                detail = (
                    f"other hosts carry {most} on {name}, and this one holds its jobs below that"
                )
                yield host, Finding("mtu", WARNING, detail, "As root, give all hosts the same MTU.")
