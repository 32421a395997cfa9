"""Clusters under KVM, in Slurm's cgroups, with a home on NFS.

On the node a, each job has its own /tmp and /var/tmp. On b, /tmp is in memory.
"""

import pytest

from tests.support.counting import COUNTER, assert_counted
from tests.support.user import eventually

# A line for each of a node's QEMUs: how many KVM CPUs it has open, and how it was started.
QEMUS = """
for pid in $(pgrep -u alice qemu-system); do
    grep -qe -incoming /proc/$pid/cmdline && how=clone || how=cold
    echo "$(ls -l /proc/$pid/fd | grep -c kvm-vcpu:) $how"
done
"""
# The guest drops its caches meanwhile, so one write does not use up what is available.
FILL = """
mkdir /fill && mount -t tmpfs -o size=100% fill /fill
available() { awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo; }
while left=$(available); [ $left -ge 16 ]; do
    dd if=/dev/zero bs=1M count=$((left - 10)) >>/fill/all
done
"""
# The GPU that a rank is told to use, and those that the device cgroup lets it open.
GPUS = """
echo $CUDA_VISIBLE_DEVICES of $(cat /dev/gpu? 2>&1 | grep 'No such device' | tr -dc '0-9\n')
"""


def memory_of(lab, job, node):
    """The figures of the job's memory cgroup."""
    script = f"""
    cd /sys/fs/cgroup/system.slice/*slurmstepd.scope/job_{job}
    cat memory.stat memory.events; echo limit $(cat memory.max)
    """
    rows = map(str.split, lab.out(script, host=node).splitlines())
    return {name: int(value) for name, value in rows}


@pytest.mark.parametrize(("option", "how"), [("", "clone"), ("--cold", "cold")])
def test_a_guest_under_kvm_fills_its_memory_within_the_jobs(lab, option, how):
    job = lab.out(f"vclust alloc --detach -w b {option} tiny")
    assert lab.out(QEMUS, user="root", host="b") == f"1 {how}"
    lab.sh(f"vclust run -j {job} -- sh -e", feed=FILL)
    memory = memory_of(lab, job, "b")
    assert 200 << 20 < memory["anon"] < memory["limit"] <= 512 << 20
    assert memory["shmem"] < 8 << 20
    assert memory["oom_kill"] == 0
    lab.sh(f"vclust cancel {job}")


def test_with_a_private_tmp_no_boot_is_wasted_and_cancel_lets_the_command_finish(lab):
    lab.sh("rm -f started ended")
    command = "trap 'sleep 2; echo in order >ended; exit' TERM; touch started; sleep 3000 & wait"
    job = lab.out(f'vclust batch -w a tiny -- sh -c "{command}"')
    lab.sh(f"until ls | grep -qx started; do [ $(squeue -hj {job} -o %i) ]; sleep 10; done")
    assert lab.out(QEMUS, user="root", host="a") == "1 cold"
    assert lab.out("find /var/lib/slurm/jobs -name memory", user="root", host="a") == ""
    lab.sh(f"vclust cancel {job}")
    assert lab.out("ls >/dev/null; cat ended") == "in order"


def test_with_a_private_tmp_two_vms_still_share_one_boot(lab):
    job = lab.out("vclust alloc --detach -w a tiny:2")
    assert lab.out(QEMUS, user="root", host="a").splitlines() == ["1 clone"] * 2
    lab.sh(f"vclust cancel {job}")


def test_a_checkpoint_on_nfs_is_restored_on_other_hosts(lab):
    job = lab.out("rm -rf ck; vclust alloc --detach -w b tiny:2")
    lab.sh(f"vclust run -j {job} -- sh -c 'hostname >/note'; vclust ckpt -j {job} ck")
    check = "cat /note; ping -c1 -W60 vm0 >/dev/null"
    said = lab.out(f"vclust alloc -N2 -r ck -- vclust run -- sh -ec '{check}'")
    assert sorted(said.splitlines()) == ["vm0: vm0", "vm1: vm1"]


def test_guests_under_kvm_are_rewound_and_started_again(lab):
    job = lab.out("vclust alloc --detach -w b tiny:2")
    lab.sh(f"vclust run -j {job} -- sh -c 'hostname >/note'; vclust snapshot take -j {job} one")
    lab.sh(f"vclust vm kill -j {job} vm1 && vclust vm start -j {job} vm1")
    check = f"vclust run -j {job} -- sh -ec 'cat /note; rm /note; sleep 1; ping -c1 -W60 vm0 >&-'"
    for _ in range(2):
        said = lab.out(f"vclust rewind -j {job} one && {check}")
        assert sorted(said.splitlines()) == ["vm0: vm0", "vm1: vm1"]
    lab.sh(f"vclust cancel {job}")


def test_tasks_on_two_hosts_share_a_log_on_nfs_and_are_resumed_from_it(lab):
    cases = "".join(f"echo {number}; sleep 1\n" for number in range(1, 9))
    lab.sh("rm -rf sweep.jsonl*; cat >cases", feed=cases)
    submit = "vclust task submit --from cases --log sweep.jsonl --resume --wait"
    lab.sh(f"vclust batch --wait -N2 host,tiny -- {submit}")
    lab.sh(f"echo 'echo 9' >>cases; vclust alloc -w b host -- {submit}")
    tasks = lab.json("vclust task list --log sweep.jsonl --json")
    assert [(task["state"], task["attempts"]) for task in tasks] == [("succeeded", 1)] * 9
    assert lab.out("cat sweep.jsonl.d/?.out").split() == list("123456789")
    assert lab.out("findmnt -no FSTYPE -T sweep.jsonl") == "nfs4"
    assert "Permission denied" in lab.sh("cat ~alice/sweep.jsonl", 1, user="root").stderr


def test_a_container_from_nfs_and_hostfs_with_a_home_on_nfs_run_under_kvm(lab):
    lab.sh("mkdir -p root/bin work; cp /usr/bin/busybox root/bin/uname")
    assert lab.out("vclust run --nodelist=b --image ./root -- uname") == "Linux"
    script = "id -u >result; ls ~/root; ! touch ~/lost 2>/dev/null"
    run = f"vclust run --nodelist=b --mem-per-cpu 256M --new hostfs -- sh -ec '{script}'"
    assert lab.out(f"cd work; {run}; ls >/dev/null; cat result").split() == ["bin", "0"]


def test_each_host_rank_has_a_gpu_of_its_own_and_the_job_no_other(lab):
    lab.sh("cat >gpus", feed=GPUS)
    said = lab.out("vclust alloc -w a --gpus-per-task=1 host:2 -- vclust run -- sh gpus")
    assert sorted(said.splitlines()) == ["vm0: 0 of 0 1", "vm1: 1 of 0 1"]
    assert lab.out("vclust alloc -w a --gpus-per-task=1 host -- vclust run -- sh gpus") == "0 of 0"


def test_a_job_under_kvm_saves_itself_to_nfs_while_it_runs_and_goes_on_on_another_host(lab):
    lab.sh("rm -rf ck out; cat >count.sh", feed=COUNTER)
    job = lab.out("vclust batch -w a --ckpt ck --ckpt-every 0:05 -b count.sh -o out tiny")
    eventually(lambda: "with a pause" in lab.out(f"vclust logs {job}", status=None), 600)
    lab.sh(f"vclust ckpt -j {job} ck; vclust wait {job}", 75)
    job = lab.out("vclust batch -w b --ckpt-every 60 -r ck")
    lab.sh(f"vclust run -j {job} -- touch /stop; vclust wait {job}")
    assert_counted(lab.out("cat out"))
