"""VMs on a host with two nodes of two cores, each with two threads."""

import json
from pathlib import Path

import pytest

from tests.support.numa_host import NODE_SIZE, numa_host, two_nodes
from tests.support.user import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
THREADED = "max,la57=off,vendor=GenuineIntel", two_nodes("-smp", "8,sockets=2,cores=2,threads=2")
ALL = [*range(8)]
SHAPE = "cd /sys/devices/system" + "".join(
    f"; echo $(cat {files})"
    for files in (
        *("cpu/cpu*/topology/physical_package_id", "cpu/cpu*/topology/thread_siblings_list"),
        *("node/node*/cpulist", "node/node*/distance"),
    )
)
IN_CPUSET = """cd /sys/fs/cgroup; echo +cpuset >cgroup.subtree_control; mkdir second
    echo 1 >second/cpuset.mems; echo $$ >second/cgroup.procs; cd - >/dev/null"""


def policies(seen):
    return [block[:2] for block in seen["memory"]]


def test_only_a_vm_with_cores_of_its_own_is_bound(vms):
    with numa_host(vms, *THREADED) as host:
        host.templates("""
            free: {inherits: bare, bind-vcpus: false}
            helped: {inherits: bare, emulator-cores: 1}
            own: {inherits: bare, custom-args: [-smp, '2,sockets=2']}
            large: {inherits: bare, memory: 1100, custom-args: [-overcommit, mem-lock=on]}
        """)

        shared = host.look(128, alloc="bare -c3")
        assert shared["virtual"] == [ALL] * 3 and policies(shared) == [["default", 128]]
        free = host.look(128, alloc="free -c2 --exclusive")
        assert free["virtual"] == [ALL[:4]] * 2 and policies(free) == [["prefer:0", 128]]

        uneven = host.look(84, 44, alloc="bare -c3 --exclusive")
        assert uneven["virtual"] == [[0, 1], [2, 3], [4, 5]]
        assert policies(uneven) == [["prefer:0", 84], ["prefer:1", 44]]
        helped = host.look(128, alloc="helped -c3 --exclusive --core-set 1-3")
        assert (helped["own"], helped["virtual"]) == ([2, 3], [[4, 5], [6, 7]])
        assert helped["memory"] == [["prefer:1", 128, [1]]]
        own = host.look(128, alloc="own -c2 --exclusive --core-set 1,2")
        assert own["virtual"] == [[2, 3], [4, 5]] and policies(own) == [["interleave:0-1", 128]]

        forbidden = host.look(128, alloc="bare -c3 --exclusive", before=IN_CPUSET)
        assert forbidden["virtual"] == uneven["virtual"]
        assert forbidden["memory"] == [["default", 128, [1]]]
        assert NODE_SIZE < 1100
        large = host.look(1100, alloc="large --exclusive", before="ulimit -l unlimited")
        assert large["memory"] == [["prefer:0", 1100, [0, 1]]]


def test_a_guest_sees_its_threads_and_nodes_and_keeps_them_on_another_host(vms):
    """Linux would take too long under two emulators, so it boots only after the last restore."""
    cache = Path(vms.env["XDG_CACHE_HOME"], "vclust")
    kernel, initramfs = (next(cache.glob(it)) for it in ("kernels/*/kernel", "images/*/initramfs"))
    script = f"mount -t sysfs sysfs /sys; {SHAPE}; echo shown; read _"
    line = f'quiet no_timer_check tsc=reliable rdinit=/bin/sh -- -c "{script}"'
    late = {"inherits": "bare", "bind-vcpus": True, "memory": 256, "kernel": str(kernel)}
    late["custom-args"] = ["-initrd", str(initramfs), "-append", line]
    with numa_host(vms, *THREADED) as host:
        host.templates(json.dumps({"late": late}))
        # A core of node 0, and half a core of node 1.
        host.sh("taskset -c 2,3,5 vclust alloc -d late -c3; vclust vm pause vm0")
        bound = host.look(170, 86)
        assert bound["virtual"] == [[2], [3], [5]]
        assert policies(bound) == [["prefer:0", 170], ["prefer:1", 86]]
        assert bound["memory"][0][2] == [0]
        host.sh("vclust ckpt saved")
        moved = host.look(170, 86, alloc="-r saved --exclusive --core-set 0,2,3")
        assert moved["virtual"] == [[0, 1], [4, 5], [6, 7]]
        assert policies(moved) == [["prefer:0", 170], ["prefer:1", 86]]
    vms.detach("-r work/saved")
    vms.sh("vclust snapshot take then; vclust rewind then; vclust vm resume vm0")
    eventually(lambda: "shown" in vms.lines("vclust console --log"), 300)
    shape = "0 0 1", "0-1 0-1 2", "0-1 2", "10 21 21 10", "shown"
    assert "\n".join(shape) in vms.sh("vclust console --log").out.replace("\r", "")
    assert "no 64-bit Linux" not in vms.sh("vclust vm dump vm0 core; vclust cancel").err


def test_under_kvm_a_guest_boots_on_uneven_sockets_and_is_cloned(vms):
    """support/real/qemu.sh says why the host's CPU lacks those features."""
    model = "max," + ",".join(f"{it}=off" for it in ("la57", "xsave", "avx", "avx2", "cx16", "pku"))
    shape = two_nodes("-smp", "4,sockets=2,cores=2", cpus_of_each=("0-1", "2-3"))
    with numa_host(vms, model, shape, threads="multi") as host:
        host.as_root("modprobe kvm-amd; chmod 666 /dev/kvm")
        host.sh("vclust alloc -d tiny -c3 --mem-per-cpu 96M --exclusive --core-set 1-3")
        assert "kvm support: enabled" in host.sh("vclust vm monitor vm0 info kvm").out
        seen = host.sh(f"vclust run -- sh -c '{SHAPE}'").out.splitlines()
        assert seen == ["0 1 1", "0 1 2", "0 1-2", "10 21 21 10"]
        bound = host.look(96, 192)
        assert bound["virtual"] == [[1], [2], [3]]
        assert bound["memory"] == [["prefer:0", 96, [0]], ["prefer:1", 192, [1]]]
        assert "-incoming" in host.as_root("cat /proc/$(pgrep qemu-system)/cmdline").out
        host.sh("vclust cancel")
