"""`ps`, `show` and `wait` only report, whatever Slurm says or omits."""

import errno
from pathlib import Path

import pytest

from tests.support.lab.fixtures import lab_with
from tests.support.lab.second_cluster import CONFIGURATION
from tests.support.user import eventually
from vclust.system.records import Stored

# The same cluster's name, with a controller and a queue of its own.
NAMESAKE = """
mkdir /opt/lab/twin; cp -R /opt/lab/slurm/. /opt/lab/twin; cd /opt/lab/twin
sed -i -E 's|/opt/lab/state|/opt/lab/twin|; s|log/slurmctld|log/twin|; /^NodeName/d' slurm.conf
printf '%s\n' SlurmctldPort=6828 SlurmctldPidFile=/run/twin.pid >>slurm.conf
echo NodeName=z State=FUTURE >>slurm.conf
slurmctld -f /opt/lab/twin/slurm.conf
"""


def files_of(lab, job):
    return set(lab.out(f"ls {lab.job(job)['directory']}").split())


def test_a_job_that_squeue_omits_keeps_its_key_and_shows_as_running(production):
    job = production.out("vclust alloc -d host")
    blind = f"{production.shadow('blind/squeue', 'exit 0')} vclust"
    assert production.json(f"{blind} show --json {job}")["state"] == "running"
    production.sh(f"{blind} ps --ended; {blind} gc; {blind} wait --timeout 0.5 {job}", 124)
    (launcher,) = (it for node in "abc" for it in production.processes(node, "vclust.launcher"))
    launcher.suspend()
    try:
        assert production.json(f"{blind} show --json {job}")["state"] == "lost"
    finally:
        launcher.resume()
    assert {"member.pem", "outcome.json"} & files_of(production, job) == {"member.pem"}
    production.sh(f"vclust run -- true; vclust cancel {job}")


def test_another_cluster_of_the_same_name_leaves_this_ones_jobs_alone(production):
    running, queued = production.out("vclust alloc -d host; vclust batch -H host").split()
    production.as_root(NAMESAKE)
    there = "SLURM_CONF=/opt/lab/twin/slurm.conf vclust"
    try:
        states = {it["id"]: it["state"] for it in production.json(f"{there} ps --ended --json")}
        assert (states[running], states[queued]) == ("running", "pending")
        assert (
            "another Slurm cluster"
            in production.sh(f"{there} gc; {there} cancel {queued}", 2).stderr
        )
        assert "outcome.json" not in files_of(production, queued)
        production.sh(f"{there} cancel --force {queued}")
        assert "outcome.json" in files_of(production, queued)
    finally:
        production.as_root("kill $(cat /run/twin.pid)")
    production.sh(f"vclust run -j {running} -- true && vclust cancel {running} && scancel {queued}")


def test_gc_records_the_end_of_a_job_that_slurm_has_forgotten(production):
    job = production.out("vclust batch -H host")
    directory = production.job(job)["directory"]
    forgetful = f"{production.shadow('blind/squeue', 'exit 0')} vclust"
    production.sh(f"scancel {job}; {forgetful} ps --ended; test ! -e {directory}/outcome.json")
    production.sh(f"{forgetful} gc; test -e {directory}/outcome.json")


def test_a_cluster_inside_an_allocation_shows_as_running_and_stays_alone(production):
    """From Slurm 24.05 on, the profile has stepmgr, under which `squeue --steps` omits its step."""
    script = "vclust alloc -d host >&2; vclust ps --json; vclust alloc -d host; vclust cancel"
    done = production.sh(f"salloc -Q sh -c '{script}'")
    assert '"running"' in done.stdout
    assert "already holds a cluster" in done.stderr


@pytest.mark.slow
def test_waiting_out_a_long_task_epilog_cancels_nothing(production):
    production.put("/opt/lab/epilog-seconds", "100")
    try:
        first = production.out("vclust batch host -- true")
        second = production.out(f"sbatch --parsable -d afterok:{first} --wrap 'touch after'")
        waited = production.sh(f"vclust wait {first}")
        production.put("/opt/lab/epilog-seconds", "0")
        assert "Slurm still holds its nodes" in waited.stderr
        eventually(lambda: not production.out("vclust ps >/dev/null; squeue -h"), 120)
    finally:
        production.put("/opt/lab/epilog-seconds", "0")
    assert [production.slurm(job, "State") for job in (first, second)] == ["COMPLETED"] * 2


def test_a_record_that_is_replaced_under_its_reader_is_read_again(tmp_path, monkeypatch):
    """The lab of real hosts does this on NFS."""
    record, read, faults = Stored(tmp_path / "job.json", "x", int), Path.read_bytes, [1, 2]
    record.write(7)

    def stale(path):
        if faults and faults.pop():
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", stale)
    assert (record.read(), faults) == (7, [])


@pytest.mark.slow
def test_ps_shows_no_more_of_other_users_than_squeue():
    with lab_with("private-data", plugin=True) as lab:
        theirs = lab.out("vclust alloc -d -J secret host", user="bob")
        assert "secret" not in str(lab.keys())
        lab.sh(f"vclust cancel {theirs}", user="bob")
        theirs = lab.out(
            "vclust alloc -d -J secret --resource-set vxlan --boot-timeout 120 tiny", user="bob"
        )
        assert "secret" in str(lab.keys())
        lab.sh(
            "vclust alloc --resource-set vxlan --boot-timeout 120 tiny -- true"
        )  # which brings the password
        ours = lab.out("vclust alloc -d host")
        assert [it["id"] for it in lab.json("vclust ps --all --json")] == [ours]
        assert lab.json("vclust ps -u bob --json") == []
        assert "there is no job" in lab.sh(f"vclust show {theirs}", 2).stderr
        lab.sh(f"vclust cancel {ours}")
        lab.sh(f"vclust cancel {theirs}", user="bob")


@pytest.mark.slow
def test_alloc_follows_its_job_to_the_cluster_that_grants_it():
    with lab_with("second-cluster") as lab:
        near = lab.out("sbatch --parsable -H --wrap true")
        script = "vclust run -- hostname; vclust show --json >shown; vclust cancel; sleep 60"
        for clusters in ("far", "far,lab"):
            alloc = f"SLURM_CLUSTERS={clusters} vclust alloc -w c host -- sh -c '{script}'"
            assert lab.out(alloc, status=143) == "host-c"
            job = lab.json("cat shown")["id"]
            assert lab.out(f"squeue -M far -h -t all -j {job} -o %T").endswith("CANCELLED")
            assert clusters != "far" or job == near
        inside = "salloc -Q -M far vclust alloc host -- vclust run -- hostname"
        assert lab.out(inside) == "host-c"
        assert lab.slurm(near, "State") == "PENDING"
        lab.sh(f"scancel {near}")
        eventually(lambda: not lab.out(f"SLURM_CONF={CONFIGURATION} squeue -h"))


@pytest.mark.slow
def test_a_job_that_a_sibling_of_the_federation_takes_runs_and_is_found():
    with lab_with("federation") as lab:
        busy = lab.out("sbatch --parsable -M lab -N2 --exclusive --wrap 'sleep 600'").split(";")[0]
        job = lab.out("vclust batch host")
        lab.await_state(job, "running")
        assert lab.out(f"squeue -h --local --all -t all -j {job} -o %T") == "REVOKED"
        assert [(it["id"], it["state"]) for it in lab.json("vclust ps --json")] == [
            (job, "running")
        ]
        assert lab.out("vclust run -- hostname") == "host-c"
        lab.sh(f"vclust cancel {job}; scancel {busy}")
