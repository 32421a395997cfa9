"""The PCI devices that a site lists, as this host has them."""

import os
from collections.abc import Iterator
from functools import partial

from ...config.batch import BatchSettings
from ...config.networks import load_sets
from ...config.site_networks import RESOURCES_FILE, Pool
from ...model.findings import OK, WARNING, Finding, examine
from ...privileged import iommu

_CORRECT = f"As root, correct {RESOURCES_FILE}."


def check_devices(site: BatchSettings) -> Iterator[Finding]:
    def each() -> Iterator[Finding]:
        for name, resources in load_sets().items():
            for kind, pool in resources.devices.items():
                check = partial(_pool, site, f"{kind} in the set {name}", pool)
                yield from examine("devices", check, _CORRECT)

    if site.setup_helper or site.spank_plugin:
        yield from examine("devices", each, _CORRECT)


def _pool(site: BatchSettings, title: str, pool: Pool) -> Iterator[Finding]:
    groups: dict[str, str] = {}
    faults: list[Finding] = []
    for address in pool.addresses:
        check = partial(_device, site, address, pool, groups)
        faults += (it for it in examine("devices", check, _CORRECT) if it.status != OK)
    # Without an IOMMU, each device has the same fault.
    yield from (it._replace(detail=f"{title}: {it.detail}") for it in dict.fromkeys(faults))
    if not faults:
        yield Finding("devices", OK, f"{title}: {len(groups)} can be lent, {pool.count} to a VM")


def _is_lent(group: str) -> bool:
    """Then all of its devices are VFIO's, listed or not."""
    try:
        return (iommu.NODES / group).stat().st_uid != 0
    except OSError:
        return False


def _device(
    site: BatchSettings, address: str, pool: Pool, groups: dict[str, str]
) -> Iterator[Finding]:
    """`groups` has the first listed device of each IOMMU group so far."""
    group = iommu.group_of(address)
    if not _is_lent(group):
        iommu.check_companions(address, pool)
    if site.spank_plugin:
        iommu.check_for_slurm(address)
    if (first := groups.setdefault(group, address)) != address:
        outcome = "a job needs both to get either" if site.spank_plugin else "they count as one"
        detail = f"{first} and {address} are in one IOMMU group, so {outcome}"
        yield Finding("devices", WARNING, detail, "As root, move the second to `companions`.")
    if not os.path.exists(iommu.DEVICES / address / "reset"):
        detail = f"Linux cannot reset {address} by itself, so a job may find the last one's data"
        yield Finding("devices", WARNING, detail, "As root, list it only if users may share that.")
