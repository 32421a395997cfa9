"""What no emulated device can show: a GPU's driver, a slow reset, and a boundless request."""

import resource

import psutil
import pytest

from vclust.model.errors import UsageError
from vclust.privileged import iommu, pci
from vclust.privileged.markers import locked_marker


@pytest.mark.parametrize(
    ("kind", "driver", "is_refused"),
    [("0x030200", "nvidia", True), ("0x030000", "vfio-pci", False), ("0x020700", "mlx5", False)],
)
def test_slurm_lends_no_gpu_that_has_a_driver(tmp_path, monkeypatch, kind, driver, is_refused):
    monkeypatch.setattr(iommu, "DEVICES", tmp_path)
    for name in ("device", driver):
        (tmp_path / name).mkdir()
    (tmp_path / "device/class").write_text(f"{kind}\n")
    (tmp_path / "device/driver").symlink_to(tmp_path / driver)
    if is_refused:
        with pytest.raises(UsageError, match="has the driver nvidia"):
            iommu.check_for_slurm("device")
    else:
        assert iommu.check_for_slurm("device") is None


def test_all_nodes_are_taken_back_before_the_first_reset(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(pci, "LOANS", tmp_path / "pci")
    monkeypatch.setattr(pci, "_give_node", lambda group, uid: steps.append(f"{group} to {uid}"))
    monkeypatch.setattr(pci, "_restore", lambda loan: steps.append("reset"))
    for group in "12":
        with locked_marker(group, 0, pci.LOANS) as loan:
            loan.save(borrower=str(tmp_path / "ended"))
    pci.take_back()
    assert (sorted(steps[:2]), steps[2:]) == (["1 to 0", "2 to 0"], ["reset", "reset"])


def test_the_right_to_lock_memory_is_bounded_by_the_host(monkeypatch):
    given = []
    monkeypatch.setattr(resource, "prlimit", lambda pid, kind, *new: given.extend(new) or (0, 0))
    pci.allow_locking(1, 1 << 30)
    assert given == [(psutil.virtual_memory().total + (1 << 30),) * 2]
