"""Which mounts belong to one job. tests/integration/real has Slurm's own."""

from pathlib import Path

import pytest

from vclust.jobs.record import Job
from vclust.system.files import Mount
from vclust.vm import scratch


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
