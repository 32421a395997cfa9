"""Races with a deletion, and drives that have no time of their last write."""

import pytest

from tests.support.specs import disk_spec
from vclust.images import repository
from vclust.images.blobs import Progress
from vclust.model.errors import UsageError
from vclust.vm.devices import Drive
from vclust.vm.spec import SavedVm
from vclust.vm.storage import drives


def test_a_revision_that_is_deleted_while_it_is_read_is_called_deleted(tmp_path, monkeypatch):
    own, read_record = repository.Repository(tmp_path, False), repository.read_record
    with own.staging() as staged:
        (staged / "layer").touch()
        own.publish(staged, "a", "", repository.Content(1, ("layer",)))

    def read_and_delete(path, kind):
        monkeypatch.undo()
        record = read_record(path, kind)
        own.delete("a", [1])
        return record

    monkeypatch.setattr(repository, "read_record", read_and_delete)
    with pytest.raises(UsageError, match="a@1 has just been deleted"):
        own.read("a", 1)


@pytest.mark.parametrize("has_stamp", [True, False])
def test_a_block_device_that_has_been_written_to_is_not_restored(tmp_path, monkeypatch, has_stamp):
    """Only root can make a block device, so a file stands in. Release 0.1.0 stored no stamp."""
    monkeypatch.setattr(drives, "is_device", lambda drive: True)
    (device := tmp_path / "device").write_bytes(bytes(3 << 20))
    drive = Drive("virtio", "none", 0, str(device), "yes", "raw")
    stamps = [drives.stamp(drive, Progress()) if has_stamp else []]
    vm = SavedVm(disk_spec(drives=[drive]), str(tmp_path / "memory"), "tcg", "", True, stamps)
    device.touch()
    drives.check_unchanged(vm, Progress())
    device.write_bytes(bytes(2 << 20) + b"x" + bytes((1 << 20) - 1))
    with pytest.raises(UsageError, match="has been written to since"):
        drives.check_unchanged(vm, Progress())
