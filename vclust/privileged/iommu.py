"""PCI devices and their IOMMU groups, as sysfs shows them. Nothing here changes anything."""

from pathlib import Path

from ..config.site_networks import Pool
from ..model.errors import UsageError, VclustError

DEVICES = Path("/sys/bus/pci/devices")
GROUPS = Path("/sys/kernel/iommu_groups")
VFIO = "vfio-pci"
_BRIDGE = "0x0604"  # the class of those that stay the host's, as VFIO allows


def driver_of(address: str) -> str:
    link = DEVICES / address / "driver"
    return link.resolve().name if link.exists() else ""


def members(group: str) -> list[str]:
    """The devices that go to a VM together."""
    found = sorted(GROUPS.glob(f"{group}/devices/*"))
    return [it.name for it in found if not (it / "class").read_text().startswith(_BRIDGE)]


def group_of(address: str) -> str:
    """Here and below, the message of a UsageError goes on from the device's address."""
    if not any(GROUPS.glob("*")):
        hint = "An admin must turn it on in the firmware, and on Intel boot with intel_iommu=on."
        raise VclustError("this host has no IOMMU, which a VM needs for a PCI device.", hint)
    group = (DEVICES / address / "iommu_group").resolve().name
    if address not in members(group):
        raise UsageError("is not a device behind this host's IOMMU.")
    return group


def check_companions(group: str, pool: Pool) -> None:
    """Refuse a group with a device that is another job's, or that the host has not given up."""
    for other in sorted({*members(group)} - {*pool.addresses, *pool.companions}):
        if other in pool.withheld:
            raise UsageError(f"shares its IOMMU group with {other}, which is not the job's.")
        if driver := driver_of(other):
            raise UsageError(
                f"shares its IOMMU group with {other}, which the host uses ({driver}).",
                "An admin can list that in `companions`.",
            )
