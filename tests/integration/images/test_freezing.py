"""A guest's processes are held still while its shares are unmounted for a checkpoint."""

import time

import pytest

from tests.support.guests import with_9p


@pytest.mark.parametrize("root", ["/sys/fs/cgroup", "/dev/.vclust-cgroup"])
def test_the_guests_processes_freeze_and_the_kernels_threads_are_left_alone(vms, root):
    vms.write("shared/file", "")
    with_9p(vms).detach("--mount shared:/src tiny")
    if root != "/sys/fs/cgroup":  # as in a guest on cgroup v1
        vms.sh("vclust run -- umount /sys/fs/cgroup")
    group = f"{root}/vclust-held"
    pid = vms.sh("vclust run -- sh -c 'while :; do :; done >/dev/null 2>&1 & echo $!'").out
    vms.sh("vclust run -- vclust:unmount")
    held = vms.sh(f"vclust run -- cat {group}/cgroup.procs {group}/cgroup.events").out
    assert held == f"{pid}populated 1\nfrozen 1\n"
    vms.sh(f"vclust run -- vclust:resume {time.time()}")
    vms.sh(f"vclust run -- sh -c 'ls /src/file && test ! -e {group}' && vclust cancel")
