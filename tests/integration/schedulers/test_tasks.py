"""Tasks and services across hosts."""

from tests.support.mpi import PROGRAM
from tests.support.user import eventually

# The lab's hosts share a kernel, which MPI would take for shared memory.
MPI = "vclust task submit --mpi -c 3 --env UCX_TLS=tcp,self"


def test_a_real_mpi_program_runs_across_hosts_with_no_sshd_and_is_cancelled_whole(plain):
    plain.write("sum.c", PROGRAM)
    job = plain.out("mpicc.mpich -o sum sum.c && vclust alloc --detach -N3 host:3")
    assert plain.out(f"{MPI} --wait -- ./sum") == "1"
    assert plain.out("vclust task output 1 | sort").splitlines() == [
        f"{rank} of 3 on host-{host}: 3" for rank, host in enumerate(plain.nodes)
    ]
    plain.sh(f"{MPI} -- ./sum forever; vclust task submit -- true")
    eventually(lambda: plain.out("vclust task output 2").count("of 3") == 3)
    states = plain.json("vclust task list --json", host=plain.nodes[2])
    assert [(it["state"], len(it["vms"])) for it in states] == [
        ("succeeded", 3),
        ("running", 3),
        ("pending", 0),
    ]
    plain.sh("vclust task cancel 2; vclust task wait 3")
    for host in plain.nodes:
        assert plain.processes(host, "sum") == []
        assert list(plain.root_of(host).glob("tmp/vclust-mpi*")) == []
    plain.sh(f"vclust cancel {job}")


def test_a_host_that_was_cut_off_reports_what_it_did_meanwhile_and_nothing_runs_twice(plain):
    first, far = plain.nodes[:2]
    job = plain.out("vclust alloc --detach -N2 -c2 host:2")
    task = "echo $JOB_ID >>ran; until [ -e go$JOB_ID ]; do sleep 0.02; done; touch done$JOB_ID"
    plain.sh(f"""set -e; : >ran
        vclust service start --settle 0 web -- sleep 1000
        for n in 1 2; do vclust task submit -w vm1 -- sh -c '{task}'; done
        until [ $(wc -l <ran) = 2 ]; do sleep 0.02; done""")
    waiting = plain.start("vclust task wait")
    port = plain.json(f"cat {plain.job(job)['directory']}/endpoints.json")["hosts"][1]["port"]
    plain.as_root("ip link set eth0 down", far)
    try:
        # What TCP does by itself after a minute of silence.
        plain.as_root(f"ss -K dport = {port}", first)
        plain.sh("touch go1 go3; until [ -e done1 ]; do sleep 0.02; done")
        plain.sh(f"vclust task submit -W -- sh -c '{task}'")
        states = [it["state"] for it in plain.json("vclust task list --json")]
        assert states == ["running", "running", "succeeded"]
    finally:
        plain.as_root("ip link set eth0 up", far)
    plain.sh("vclust task wait 1; touch go2")
    assert "3 succeeded" in plain.finish(waiting).stderr
    assert plain.out("sort ran; rm ran go? done?").split() == ["1", "2", "3"]
    assert [it["attempts"] for it in plain.json("vclust task list --json")] == [1, 1, 1]
    assert [it["state"] for it in plain.json("vclust service stop web --json")] == ["stopped"] * 2
    plain.sh(f"vclust cancel {job}")
    assert plain.job(job)["tasks"]["succeeded"] == 3
