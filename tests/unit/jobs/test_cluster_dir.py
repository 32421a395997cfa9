"""The clean-up after a launcher that has been killed."""

import os
import subprocess
import uuid
from contextlib import closing

import pytest

from vclust.jobs.cluster_dir import ClusterDirectory, clear_abandoned, clear_dead_agents
from vclust.jobs.directory import JobDirectory
from vclust.jobs.record import Job
from vclust.model.errors import Unreachable
from vclust.model.states import State
from vclust.system.processes import CLUSTER_MARK


def abandon(tmp_path, backend):
    job = Job("1", None, "u", "h", "tiny", 1, "c", "/l", 0, backend=backend, job_dir=str(tmp_path))
    job = job.noting(cluster="" if backend == "local" else backend)
    JobDirectory.of(job).write(job)
    with closing(ClusterDirectory.create(tmp_path)) as cluster:
        cluster.record(job)
    return cluster.path


def etcd_is_away(*_):
    raise Unreachable("it is away.")


@pytest.mark.parametrize("unregister", [None, etcd_is_away])
def test_a_schedulers_job_is_recorded_as_lost_without_etcd(tmp_path, unregister):
    clear_abandoned([path := abandon(tmp_path, "slurm")], 0, unregister)
    assert JobDirectory(tmp_path).read().state is State.LOST
    assert not path.exists()


def test_a_local_launchers_directory_stays_until_etcd_has_heard(tmp_path):
    path, heard = abandon(tmp_path, "local"), []
    for unregister in (None, etcd_is_away):
        clear_abandoned([path], 0, unregister)
        assert path.exists()
    clear_abandoned([path], 0, lambda *given: heard.append(given))
    assert heard == [(path.name, JobDirectory(tmp_path).read(), True)]
    assert heard[0][1].state is State.LOST
    assert not path.exists()


def test_a_dead_agents_processes_are_left_to_its_launcher(tmp_path):
    cluster = str(uuid.uuid4())
    for place in ("clusters", "nodes"):
        (tmp_path / place / cluster).mkdir(parents=True)
    env = os.environ | {CLUSTER_MARK: cluster}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=env) as command:
        clear_dead_agents(tmp_path)
    assert command.returncode == 0
    assert not (tmp_path / "nodes" / cluster).exists()
    job = Job("1", None, "u", "h", "tiny", 1, cluster, str(tmp_path), 0)
    assert job.launcher_dir == tmp_path / "clusters" / cluster
