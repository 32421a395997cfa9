"""Containers and hostfs on Slurm, with VMs on different hosts."""

import pytest

from tests.support.containers import entry, small_system, write_image
from tests.support.mpi import PROGRAM

MEMBER = """
peers=vm0=http://10.200.0.1:2380,vm1=http://10.200.0.2:2380,vm2=http://10.200.0.3:2380
own=http://10.200.0.$((VCLUST_RANK + 1))
exec etcd --name vm$VCLUST_RANK --data-dir /data/etcd --initial-cluster $peers \\
    --listen-peer-urls $own:2380 --initial-advertise-peer-urls $own:2380 \\
    --listen-client-urls $own:2379 --advertise-client-urls $own:2379 \\
    --heartbeat-interval 1000 --election-timeout 10000
"""


def test_an_image_is_imported_on_the_login_node_and_runs_on_the_others(plain):
    write_image(plain.home / "app", small_system(), [entry("version", b"1")], Env=["A=b"])
    script = "vclust run -- sh -c 'echo $A $(cat /version)'"
    script += "; vclust run -w vm0 -- /.vclust/bin/ping -qc1 vm1 >/dev/null"
    plain.write("job", script)
    found = plain.out("vclust alloc -N2 -J app --image ./app 2 -- sh -e job | sort")
    assert found.splitlines() == ["vm0: b 1", "vm1: b 1"]
    assert len({vm["host"] for vm in plain.job("app")["vms"]}) == 2
    assert plain.out("vclust run --image app -p debug -- cat /version") == "1"
    plain.sh("vclust image delete app")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_mpi_and_a_three_member_etcd_run_across_hostfs_vms(plain):
    plain.sh("mkdir -p work")
    plain.write("work/sum.c", PROGRAM)
    plain.write("work/member", MEMBER)

    def out(script):
        return plain.out(f"cd work; {script}")

    job = out("vclust alloc -d -N3 --disk 1G:/data --boot-timeout 140 hostfs:3")
    assert len({vm["host"] for vm in plain.job(job)["vms"]}) == 3
    out("vclust run -w vm1 -- mpicc.mpich -o sum sum.c")
    out("vclust task submit --mpi -c 3 --wait -- ./sum")
    assert out("vclust task output 1 | sort").splitlines() == [
        f"{rank} of 3 on vm{rank}: 3" for rank in range(3)
    ]
    out("vclust service start etcd -- sh member")
    ask = "vclust run -w vm{0} -- etcdctl --command-timeout 100s --dial-timeout 100s"
    ask += " --endpoints vm{0}:2379"
    out(ask.format(0) + " put key value")
    assert out(ask.format(2) + " get --print-value-only key") == "value"
    assert out(ask.format(1) + " member list").count("started") == 3
    plain.sh(f"vclust cancel {job}")
