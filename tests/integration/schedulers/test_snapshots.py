"""Power, snapshots and the pytest plugin, across hosts."""

import shutil

import pytest

from tests.support.accounts import CHECKOUT
from tests.support.conversation import CONVERSATION, say

SCRIPT = f"""
{CONVERSATION}
{say(40)}
vclust net delay vm0 20ms && vclust snapshot take start
{say(1)}
vclust net partition vm0 vm1
! vclust run -w vm0 -- ping -c1 -W1 vm1 >/dev/null || exit
vclust vm kill vm1 && vclust show --json | grep -c '"killed"'
vclust rewind start && vclust net show --json | grep -c '"kind"'
{say(2)}
"""


def test_a_connection_and_a_fault_between_two_hosts_go_back(plain):
    plain.write("script", SCRIPT)
    said = plain.out("vclust alloc -N2 tiny:2 -- sh -e script")
    assert said.split() == ["40", "41", "1", "1", "42"]


@pytest.mark.slow
def test_power_and_rewinds_need_no_faults_on_a_kernel_network(site):
    job = site.out("vclust alloc -d -N2 --resource-set vxlan tiny:2")
    site.sh(f"{CONVERSATION}{say(40)}; vclust snapshot take start && {say(1)}")
    site.sh("vclust vm kill vm1 && vclust vm start vm1 && vclust run -w vm1 -- ping -c1 -W20 vm0")
    assert site.out(f"vclust rewind start && {say(2)}") == "42"
    site.sh(f"vclust cancel {job}")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_runs_with_a_member_on_each_host(plain):
    shutil.copytree(CHECKOUT / "examples/etcd", plain.home / "etcd")
    plain.sh("etcd/make-image.sh")
    options = "-p no:cacheprovider --vclust-backend=slurm --vclust-scheduler-args='-N3 -t 30'"
    running = plain.start(f"/opt/vclust/bin/python -B -m pytest {options} etcd")
    running.wait(800)
    assert "4 passed" in plain.finish(running).stdout
    last = plain.json("vclust ps --ended --json")[-1]
    assert len({vm["host"] for vm in plain.job(last["id"])["vms"]}) == 3
    plain.sh("vclust image delete etcd")
