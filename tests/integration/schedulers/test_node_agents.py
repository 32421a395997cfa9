"""A node agent that is stopped, signalled alone, or never started."""

import pytest

from tests.support.user import eventually

SCRATCH = "ls -A /tmp/vclust-$UID/nodes"


def test_a_stopped_agent_is_woken_and_has_time_to_clear_its_host(plain):
    job = plain.out("vclust alloc -d -w r2n1,r2n10 host:2")
    plain.sh(f"vclust service start -j {job} slow -- sh -c \"trap '' TERM; exec sleep 100\"")
    assert plain.out(SCRATCH, host="r2n10")
    plain.processes("r2n10", "vclust.node")[0].suspend()
    plain.sh(f"vclust cancel {job}")
    assert plain.out(SCRATCH, host="r2n10") == ""


def test_an_agent_whose_slurmstepd_is_stopped_still_clears_its_host(plain):
    job = plain.out("vclust alloc -d -w r2n1,r2n10 host:2")
    assert plain.out(SCRATCH, host="r2n10")
    stepd = plain.processes("r2n10", "vclust.node")[0].parent()
    assert stepd.name() == "slurmstepd"
    stepd.suspend()
    try:
        client = plain.start(f"vclust cancel {job}")
        eventually(lambda: plain.out(SCRATCH, host="r2n10") == "", 30)
    finally:
        stepd.resume()
    plain.finish(client)


def test_an_agent_that_is_stopped_before_its_greeting_is_woken_too(plain):
    """Its etcd is slow, so that the agent then needs some seconds to clear its host."""
    slow = "until [ -e /home/alice/etcd-may-start ]; do sleep .1; done; sleep 3"
    path = plain.shadow("stopping/etcd", f'kill -STOP $PPID; {slow}; exec /usr/bin/etcd "$@"')
    client = plain.start(f"{path} vclust alloc -w r2n1 host -- true")
    eventually(lambda: "stopped" in [it.status() for it in plain.processes("r2n1", "vclust.node")])
    assert plain.out(SCRATCH, host="r2n1")
    plain.client("alloc").terminate()
    plain.sh("touch etcd-may-start")
    plain.finish(client, 143)
    assert plain.out(SCRATCH, host="r2n1") == ""


def test_scancel_is_named_also_if_it_reaches_only_another_hosts_agent(plain):
    job = plain.out("vclust alloc -d -w r2n1,r2n10 host:2")
    log = f"{plain.job(job)['directory']}/logs/vclust.log"
    (slurmd,) = (it for it in plain.processes("r2n1", users=["root"]) if it.name() == "slurmd")
    slurmd.suspend()
    try:
        plain.sh(f"scancel {job}")
        eventually(lambda: "with status" in plain.out(f"cat {log}"), 60)
    finally:
        slurmd.resume()
    ended = plain.json(f"vclust wait --json {job}", status=143)
    assert (ended["state"], ended["reason"]) == ("cancelled", "it was cancelled")


def test_a_step_that_somebody_cancels_ends_its_job(plain):
    """Only the first host says why, and on busy ones the other's exit could come before that."""
    job = plain.out(f"{plain.late_srun('srun: error')} vclust alloc -d -w r2n1,r2n10 host:2")
    plain.sh(f"scancel {job}.0")
    assert plain.json(f"vclust wait --json {job}", status=143)["reason"] == "it was cancelled"
    plain.sh("vclust alloc -w r2n1,r2n10 host:2 -- true")  # which clears what those agents left


@pytest.mark.slow
def test_the_one_host_that_cannot_reach_srun_is_named(plain):
    """It takes the launch request, and then neither its output nor its error gets through."""
    rules = ["priority 1 sport 6818 lookup main", "priority 2 dport 32768-65534 unreachable"]
    plain.as_root("; ".join(f"ip rule add {rule}" for rule in rules), "r2n10")
    try:
        error = plain.sh("vclust alloc -d --boot-timeout 1 -w r2n1,r2n10 host:2", 125).stderr
    finally:
        plain.as_root("; ".join(f"ip rule del {rule}" for rule in rules), "r2n10")
    assert "the node agent on r2n10 said nothing" in error
