"""The records of a job's earlier starts under Slurm."""

from vclust.batch.slurm import restart, submission
from vclust.jobs.directory import JobDirectory
from vclust.jobs.record import Job
from vclust.model.errors import Cause
from vclust.model.states import State


def test_a_start_that_was_requeued_to_go_on_has_ended_with_a_cause(tmp_path):
    job = Job("7", None, "alice", "a", "tiny", 1, "uuid", "/local", 0, job_dir=str(tmp_path))
    directory = JobDirectory(tmp_path)
    directory.write(waiting := restart.as_waiting(job.noting(cluster="slurm")))
    submission._close(waiting)
    assert (directory.read().state, directory.read().cause) == (
        State.CHECKPOINTED,
        Cause.CHECKPOINTED,
    )
