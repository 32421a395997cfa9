"""Which of a scheduler's old jobs are forgotten."""

import os
import time

from vclust.jobs.record import RETENTION_SECONDS, Job
from vclust.jobs.store import LinkedStore
from vclust.model.states import State


def test_only_a_job_that_has_long_ended_is_forgotten_and_a_silent_one_is_looked_up(tmp_path):
    store, asked = LinkedStore(tmp_path), []
    for job_id, state, age in (
        ("1", State.COMPLETED, RETENTION_SECONDS + 60),
        ("2", State.COMPLETED, RETENTION_SECONDS - 60),
        ("3", State.PENDING, RETENTION_SECONDS + 60),
    ):
        directory = store.create()
        path = directory.path
        job = Job(
            job_id, None, "u", "h", "host", 1, path.name, "", 0, state=state, job_dir=str(path)
        )
        directory.write(job := job.noting(cluster="c"))
        store.link(job)
        os.utime(path, (time.time() - age,) * 2)
    for _ in range(2):
        store.forget_expired(asked.append)
    assert sorted(job.id for job in store.everything()) == ["2", "3"]
    assert sorted(os.listdir(tmp_path / "ids/c")) == ["2", "3"]
    assert [job.id for job in asked] == ["3"]
