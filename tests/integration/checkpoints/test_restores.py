"""A restore takes the checkpoint as it is when its job starts, on a CPU that can run it."""

import pytest

from tests.support.guests import offline
from tests.support.user import eventually, wrap_qemu

from .test_checkpoints import generations

COUNT = "vclust run -- sh -c 'n=$(cat /n); echo $n; echo $((n + 1)) >/n' && vclust ckpt ck"


@pytest.mark.slow
def test_chained_restores_each_go_on_from_the_last_and_leave_one_generation(vms):
    offline(vms).sh(
        """vclust alloc tiny -- sh -c "vclust run -- sh -c 'echo 0 >/n'; vclust ckpt ck" """
    )
    vms.write("count", COUNT)
    alone = "--exclusive --core-set 0"
    blocker = vms.detach(f"{alone} host")
    jobs = [
        vms.sh(f"vclust batch {alone} -r ck -E count -o out -e err%j").out.strip() for _ in "123"
    ]
    vms.sh(f"vclust cancel {blocker}")
    for job in jobs:
        vms.sh(f"vclust wait {job}")
    found = vms.sh("vclust alloc -r ck -- vclust run -- cat /n").out
    assert (found, len(generations(vms))) == ("3\n", 1)


def test_a_lesser_cpu_is_refused_by_what_it_lacks(vms):
    offline(vms).sh("vclust alloc tiny -- vclust ckpt ck")
    wrap_qemu(vms, '"$@" ${4:+-cpu max,la57=off,-sse4.2,-popcnt}')
    error = vms.sh("vclust alloc -r ck -- true", 125).err
    assert "made on a CPU with popcnt, sse4.2, which this one lacks" in error


def test_ckpt_names_the_commands_whose_results_a_restore_loses(vms):
    offline(vms).detach("tiny")
    vms.sh("vclust service start idler -- sleep 1000 && vclust task submit -- sleep 1000")
    client = vms.start("exec vclust run -- sh -c 'echo; exec sleep 1000'")
    client.stdout.readline()
    named = vms.sh("vclust ckpt ck").err
    assert named.partition("are lost:\n")[2].splitlines()[:-1] == [
        "  vm0: 'sh -c echo; exec sleep 1000'"
    ]
    client.communicate(timeout=30)


def test_the_hosts_script_saves_the_guests_alive(vms):
    vms.write("guest", "echo ready; exec sleep 1000")
    vms.write("host", "trap 'sleep 1; vclust ckpt --continue ck; exit' TERM; sleep 1000 & wait")
    vms.configure("grace-period: 60\n")
    job = vms.sh("vclust batch -E host -b guest -o out tiny").out.strip()
    eventually(lambda: "ready" in (vms.home / "out").read_text())
    vms.sh(f"vclust cancel {job}")
    vms.sh("vclust alloc -r ck -- vclust run -- pidof sleep")
