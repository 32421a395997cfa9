"""Where large files go. tests/integration/real has Slurm's own mounts."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from vclust.config.settings import load_settings
from vclust.jobs.record import Job
from vclust.system.files import Mount
from vclust.vm.storage import scratch


@pytest.mark.parametrize(
    ("root", "job_id", "number", "is_private"),
    [
        ("/var/lib/slurm/jobs/12/.12/_tmp", "12", "", True),  # job_container/tmpfs
        ("/tmp/slurm.12.0/tmp", "12", "", True),  # spank-private-tmpdir
        ("/tmp/slurm-12", "12", "", True),  # auto_tmpdir
        ("/jobs/15/.15/_tmp", "12_3", "15", True),  # an array's task
        ("/jobs/120/.120/_tmp", "12", "", False),
        ("/disk12/tmp", "12", "", False),
        ("/", "12", "", False),
    ],
)
def test_a_mount_ends_with_the_job_whose_number_it_has(
    monkeypatch, root, job_id, number, is_private
):
    monkeypatch.setattr(scratch, "mount_of", lambda _: Mount("ext4", root))
    local = Job(job_id, None, "u", "h", "tiny", 1, "c", "", 1.0)
    assert scratch.ends_with(local.noting(cluster="c", number=number), Path("/tmp")) == is_private
    assert not scratch.ends_with(local, Path("/tmp"))


@pytest.mark.parametrize(("mode", "chosen"), [(0o700, "disk"), (0o777, "memory")])
def test_a_directory_on_disk_is_preferred_unless_it_is_unsafe(monkeypatch, tmp_path, mode, chosen):
    usual = replace(load_settings(), local_dir=tmp_path / "memory")
    other = replace(usual, local_dir=tmp_path / "disk")
    other.local_dir.mkdir()
    other.local_dir.chmod(mode)
    monkeypatch.setattr(scratch, "is_in_memory", lambda path: path == usual.local_dir)
    monkeypatch.setattr(scratch, "_alternative", lambda _: other)
    assert scratch.directory(usual) == tmp_path / chosen
    assert (other.local_dir / "warm" in scratch.warm_caches(usual)) == (chosen == "disk")
