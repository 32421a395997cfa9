"""PCI devices and their IOMMU groups, as sysfs shows them. Nothing here changes anything."""

from pathlib import Path

from ..config.site_networks import Pool
from ..model.errors import UsageError, VclustError

DEVICES = Path("/sys/bus/pci/devices")
GROUPS = Path("/sys/kernel/iommu_groups")
NODES = Path("/dev/vfio")  # one for each group that VFIO has
VFIO = "vfio-pci"
_BRIDGE = "0x0604"  # the class of those that stay the host's, as VFIO allows
_GPU = "0x03"


def driver_of(address: str) -> str:
    link = DEVICES / address / "driver"
    return link.resolve().name if link.exists() else ""


def members(group: str) -> list[str]:
    """The devices that go to a VM together."""
    found = sorted(GROUPS.glob(f"{group}/devices/*"))
    return [it.name for it in found if not (it / "class").read_text().startswith(_BRIDGE)]


def group_of(address: str) -> str:
    if not any(GROUPS.glob("*")):
        hint = "An admin must turn it on in the firmware, and on Intel boot with intel_iommu=on."
        raise VclustError("this host has no IOMMU, which a VM needs for a PCI device.", hint)
    group = (DEVICES / address / "iommu_group").resolve().name
    if address not in members(group):
        raise UsageError(f"{address} is not a device behind this host's IOMMU.")
    return group


def check_companions(address: str, pool: Pool) -> None:
    """Refuse a group with a device that is another job's, or that the host has not given up."""
    for other in sorted({*members(group_of(address))} - {*pool.addresses, *pool.companions}):
        shares = f"{address} shares its IOMMU group with {other}"
        if other in pool.withheld:
            raise UsageError(f"{shares}, which is not the job's.")
        if driver := driver_of(other):
            hint = "An admin can list that in `companions`."
            raise UsageError(f"{shares}, which the host uses ({driver}).", hint)


def check_for_slurm(address: str) -> None:
    """Refuse a GPU that has a driver, which would renumber the files that Slurm goes by."""
    is_gpu = (DEVICES / address / "class").read_text().startswith(_GPU)
    if is_gpu and (driver := driver_of(address)) not in ("", VFIO):
        hint = f"An admin must keep it on {VFIO}, with its node in {NODES} as the GRES's `File`."
        raise UsageError(f"{address} has the driver {driver}, so any job may be using it.", hint)
