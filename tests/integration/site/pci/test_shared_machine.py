"""PCI devices through sudo and the helper, in a guest that has an IOMMU."""

import json
import shlex
import uuid

import pytest

from tests.support.iommu.host import CROWDED, DISKS, LENT, NEIGHBOUR, PAIR, READ_DISK

# Stands in for the helper's `tee`. It does what /run/trap says, after that many writes to sysfs.
TRAPPED_TEE = """#!/bin/sh
read -r count action </run/trap
echo "$((count - 1)) $action" >/run/trap
echo "${1##*/}" >>/run/writes
/usr/bin/real-tee "$@" || exit
[ "$count" != 1 ] || eval "$action"
"""


@pytest.fixture(scope="module")
def site_host(iommu_host):
    iommu_host.sh("root", "vclust admin init --etcd-servers 127.0.0.1 --etcd-auth-type none")
    iommu_host.list_devices(
        disk={"disk": {"addresses": DISKS}},
        both={"disk": {"addresses": DISKS, "count": 2}},
        pair={"edu": {"addresses": PAIR[0]}},
        crowded={"edu": {"addresses": CROWDED}},
        cleared={"edu": {"addresses": CROWDED, "companions": NEIGHBOUR}},
    )
    return iommu_host


@pytest.fixture
def trap(host):
    host.sh("root", "mv /usr/bin/tee /usr/bin/real-tee")
    host.sh("root", "cat >/usr/bin/tee; chmod 755 /usr/bin/tee", feed=TRAPPED_TEE)
    yield lambda count, action: host.sh(
        "root", f"echo {count} {shlex.quote(action)} >/run/trap; : >/run/writes"
    )
    host.sh("root", "mv /usr/bin/real-tee /usr/bin/tee")


def ask(verb, **request):
    return f"echo {shlex.quote(json.dumps(request))} | sudo -n /opt/vclust/bin/vclust-setup {verb}"


def create(resource_set, cluster=None, **more):
    """What a launcher asks for one VM of 256 MiB."""
    job = {"cluster": cluster or str(uuid.uuid4()), "name": None, "definition": "tiny"}
    job |= {"time_limit": None, "vm_count": 1, "cpus": 1, "core_set": None, "exclusive": False}
    devices = {"resource_set": resource_set, "vms": [1], "memory": 256, **more}
    return ask("create", **job, may_wait=False, memory=None, enter=True, devices=devices)


def borrow(host, user, resource_set, cluster=None):
    """A launcher with no VM, which gives its devices back at the end of its stdin."""
    cluster = cluster or str(uuid.uuid4())
    lines = create(resource_set, cluster), "ulimit -l", "echo ready", "cat"
    return host.start(user, "; ".join((*lines, ask("delete", cluster=cluster), "ulimit -l")))


def refusal(host, user, script):
    return json.loads(host.sh(user, script, status=2).stdout)["error"]


def test_each_vm_drives_a_disk_of_its_own_and_cannot_be_saved(host):
    job = host.out("alice", "vclust alloc -d --resource-set disk tiny:2")
    assert [host.state()[it] for it in DISKS] == [LENT.format("alice")] * 2
    write = 'echo "from vm$VCLUST_RANK" | dd of=/dev/nvme0n1 bs=4096 seek=1 conv=fsync 2>/dev/null'
    said = host.out("alice", f"vclust run -- sh -ec '{READ_DISK}; {write}'")
    assert sorted(said.splitlines()) == ["vm0: this is disk 0", "vm1: this is disk 1"]
    assert [host.disk(n).read_bytes()[4096:4104] for n in (0, 1)] == [b"from vm0", b"from vm1"]

    error = host.sh("bob", "vclust run --new tiny --resource-set disk -- true", 2).stderr
    assert "0 of the 1 `disk` devices needed are free." in error
    assert "Permission denied" in host.sh("bob", f"exec <{host.node_of(DISKS[0])}", 2).stderr

    for command in ("ckpt saved", "snapshot take now", "vm kill vm0,vm1; vclust ckpt saved"):
        error = host.sh("alice", f"vclust {command}", 2).stderr
        assert any(f"vm{n} has its host's PCI device {it}," in error for n, it in enumerate(DISKS))
    again = f"vclust vm start vm1; vclust run -w vm1 -- sh -ec '{READ_DISK}'"
    assert host.out("alice", again) == "this is disk 1"
    host.sh("alice", f'vclust cancel {job}; test -z "$(ls /tmp/vclust-61001/warm)"')
    assert host.state() == host.at_rest
    mine = f"/sys/bus/pci/devices/{DISKS[0]}/nvme/*/nvme*n1"
    read = f"until [ -e {mine} ]; do sleep 0.1; done; head -n1 /dev/$(basename {mine})"
    assert host.out("root", read) == "this is disk 0"


def test_a_vm_gets_the_whole_group_and_a_killed_launcher_loses_it(host):
    # `edu` computes the factorial of what is written to its third register.
    factorials = """for it in /sys/bus/pci/devices/*; do
        [ $(cat $it/device) = 0x11e8 ] || continue
        echo 1 >$it/enable; place=$(($(head -c18 $it/resource) + 8))
        devmem $place 32 5; until [ $(($(devmem $((place + 24)) 32))) = 0 ]; do :; done
        echo $(($(devmem $place 32)))
    done"""
    script = f"vclust run -- sh -ec {shlex.quote(factorials)}; echo $PPID; echo ready; exec cat"
    job = host.start(
        "alice", f"exec vclust alloc --resource-set pair tiny -- sh -ec {shlex.quote(script)}"
    )
    *results, launcher = job.said
    assert results == ["120", "120"]
    assert [host.state()[it] for it in PAIR] == [LENT.format("alice")] * 2
    host.sh("alice", f"kill -KILL {launcher}")
    job.communicate()
    host.sh("bob", ask("init"))  # as any user's next job does
    assert host.state() == host.at_rest


def test_two_users_get_different_devices_and_cannot_free_each_others(host):
    cluster = str(uuid.uuid4())
    jobs = [borrow(host, "alice", "disk", cluster), borrow(host, "bob", "disk")]
    assert [json.loads(job.said[0])["devices"] for job in jobs] == [[[[it]]] for it in DISKS]
    assert [job.said[1] for job in jobs] == [str((256 + 1024) << 10)] * 2
    for user, own, other in (("alice", *DISKS), ("bob", *DISKS[::-1])):
        host.sh(user, f"exec <>{host.node_of(own)}")
        assert "Permission denied" in host.sh(user, f"exec <{host.node_of(other)}", 2).stderr
    assert "another user" in host.sh("bob", ask("delete", cluster=cluster), 125).stdout
    assert "malformed" in refusal(host, "bob", create("disk", addresses=[DISKS[0]]))
    assert [host.state()[it] for it in DISKS] == [LENT.format("alice"), LENT.format("bob")]
    assert jobs[1].communicate()[0].split()[-1] == "8192"
    # One is free, and it is not touched for a request that needs two.
    assert "1 of the 2 `disk` devices needed are free" in refusal(host, "bob", create("both"))
    assert [host.state()[it] for it in DISKS] == [LENT.format("alice"), "nvme"]
    jobs[0].communicate()


def test_a_request_for_no_device_gets_no_locked_memory(host):
    cluster = str(uuid.uuid4())
    lines = create("disk", cluster, vms=[0]), "ulimit -l", ask("delete", cluster=cluster)
    assert host.out("alice", "; ".join(lines)).splitlines()[1] == "8192"


def test_of_users_who_ask_at_once_no_two_get_the_same_device(host):
    scripts = [(user, f"{create('disk')} || :; echo ready; cat") for user in ("alice", "bob") * 2]
    jobs = host.start_together(scripts)
    lent = [json.loads(job.said[0]).get("devices") for job in jobs]
    assert sorted(filter(None, lent)) == [[[[it]]] for it in DISKS]
    for job in jobs:
        job.communicate()
    host.sh("root", "vclust-setup init")


def test_a_device_that_is_still_open_stays_out_of_use_until_it_is_closed(host):
    job, node = borrow(host, "alice", "disk"), host.node_of(DISKS[0])
    # Outside the job, so that it is not killed with it. It keeps only the device's descriptor.
    holder = host.start("alice", f"exec python3 /run/hold_device.py {node} {DISKS[0]}")
    job.communicate()
    assert job.returncode == 0
    assert host.state()[DISKS[0]] == LENT.format("root")
    assert f"{DISKS[0]} is not back from its last job" in refusal(host, "bob", create("both"))
    holder.communicate()
    job = borrow(host, "bob", "both")
    assert json.loads(job.said[0])["devices"] == [[[it] for it in DISKS]]
    job.communicate()


def test_the_next_helper_finishes_for_one_that_was_killed(host, trap):
    trap(2, "kill -KILL $PPID")
    assert host.sh("alice", create("disk"), None).returncode != 0
    assert host.state()[DISKS[0]] == "vfio-pci"  # its override, and no driver
    host.sh("bob", ask("init"))
    assert host.state() == host.at_rest
    said = host.out("root", f"timeout 600 /opt/vclust/bin/python /run/crash_lender.py {DISKS[0]}")
    writes = ["driver_override", "unbind", "bind", "reset", "unbind", "driver_override", "bind"]
    assert said.splitlines() == [f"{n} {it} nvme (null)" for n, it in enumerate(writes, 1)]


def test_a_driver_that_does_not_answer_holds_up_neither_the_helper_nor_other_devices(host, trap):
    host.sh("root", "mkfifo /run/answer")
    trap(2, "cat /run/answer")
    script = f"{create('disk')} || :; echo ready; cat"
    stuck = host.start("alice", script)
    assert "no answer within 20 s" in stuck.said[0]
    job = borrow(host, "bob", "disk")
    assert json.loads(job.said[0])["devices"] == [[[DISKS[1]]]]
    host.sh("root", ": >/run/answer; rm /run/answer")
    job.communicate()
    stuck.communicate()


def test_a_group_is_lent_only_if_the_host_has_given_up_all_of_it(host):
    error = refusal(host, "alice", create("crowded"))
    assert f"{CROWDED} shares its IOMMU group with {NEIGHBOUR}, which the host uses (nvme)" in error
    assert host.state() == host.at_rest
    job = borrow(host, "alice", "cleared")
    assert json.loads(job.said[0])["devices"] == [[[CROWDED, NEIGHBOUR]]]
    job.communicate()


def test_doctor_checks_the_list_and_a_job_that_would_be_saved_is_refused(host):
    report = host.sh("alice", "vclust doctor", 1).stdout
    assert "disk in the set both: 2 can be lent, 2 to a VM" in report
    assert f"edu in the set crowded: {CROWDED} shares its IOMMU group" in report
    assert f"edu in the set pair: Linux cannot reset {PAIR[0]}" in report
    error = host.sh("alice", "vclust batch --ckpt saved --resource-set disk tiny -- true", 2).stderr
    assert "--ckpt cannot save VMs that have the PCI devices (disk)" in error
