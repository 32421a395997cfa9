"""PCI devices as GRES, and vhost-net, under a Slurm in a guest that has an IOMMU."""

import json
import shlex

import pytest

from tests.support.conversation import CONVERSATION, OFFLOADS, TRANSFER, say
from tests.support.iommu.host import DISKS, LENT, READ_DISK
from tests.support.iommu.steps import step

# The second disk is always VFIO's, and the node of its group is the file of its GRES.
PREPARE = f"""
mknod -m 666 /dev/disk0 c 120 0
/usr/sbin/modprobe vfio-pci
cd /sys/bus/pci
echo vfio-pci >devices/{DISKS[1]}/driver_override
echo {DISKS[1]} >drivers/nvme/unbind
echo {DISKS[1]} >drivers_probe
echo 'private: {{type: ethernet, settings: {{interface: eth0}}}}' >/etc/vclust/networks.yaml
"""
COUNT_VHOST = "find /proc/[0-9]*/fd -lname /dev/vhost-net 2>/dev/null | wc -l"


@pytest.fixture(scope="module")
def site_host(iommu_host):
    iommu_host.sh("root", f"umask 022; {PREPARE}")
    iommu_host.list_devices({"vxlan": {"networks": "private"}}, disk={"disk": {"addresses": DISKS}})
    iommu_host.script("slurm.sh", "/dev/disk0", iommu_host.node_of(DISKS[1]))
    return iommu_host


def lent_to(process):
    return json.loads(process.said[0])["devices"]


SHOW = "cat $VCLUST_HANDOVER; echo; echo $SLURM_JOB_ID; echo ready; exec cat"


def test_vclust_asks_for_the_gres_and_the_vm_drives_its_disk(host):
    script = f"squeue -h -o %b; vclust run -- sh -ec {shlex.quote(READ_DISK)}"
    said = host.out(
        "alice", f"vclust alloc --resource-set disk tiny -- sh -ec {shlex.quote(script)}"
    )
    assert said.splitlines() == ["gres:disk:1", "this is disk 0"]


def test_a_job_gets_the_device_that_slurm_has_allocated_though_another_is_free(host):
    other = host.start("alice", "srun --gres=disk:1 sh -c 'echo ready; exec cat'")
    job = host.start("bob", step("disk", "--gres=disk:1", f": <>{host.node_of(DISKS[1])}; {SHOW}"))
    assert lent_to(job) == [[[DISKS[1]]]]
    assert [host.state()[it] for it in DISKS] == ["nvme", LENT.format("bob")]
    for process in (job, other):
        process.communicate()


def test_the_epilog_returns_the_device_of_a_killed_slurmstepd(host):
    job = host.start("alice", step("disk", "--gres=disk:1", f"echo $PPID; {SHOW}"))
    assert host.state()[DISKS[0]] == LENT.format("alice")
    host.sh("root", f"kill -KILL {job.said[0]}; scancel {job.said[-1]}")  # srun would wait on
    job.communicate()


def test_taps_use_vhost_net_and_a_checkpoint_does_without(host):
    def assert_works(vhost_count, total):
        assert host.out("root", COUNT_VHOST) == vhost_count
        assert host.out("alice", f"{say(1)}; {OFFLOADS}").split() == [total, "11"]
        sent, received = host.out("alice", TRANSFER).splitlines()
        assert sent == received

    host.sh("root", "chmod 666 /dev/vhost-net")
    host.sh("alice", f"vclust alloc -d --resource-set vxlan tiny:2; {CONVERSATION}")
    assert_works("2", "1")
    host.sh("alice", "vclust ckpt saved; vclust alloc -d -r saved")
    assert_works("2", "2")
    host.sh("root", "chmod 600 /dev/vhost-net")
    host.sh("alice", "vclust ckpt saved; vclust alloc -d -r saved")
    assert_works("0", "3")
    host.sh("alice", "vclust cancel")
