"""A guest's processes are held still while its shares are unmounted for a checkpoint."""

import time

from .conftest import offline

HELD = "/sys/fs/cgroup/vclust-held"


def test_the_guests_processes_freeze_and_the_kernels_threads_are_left_alone(vms):
    vms.write("shared/file", "")
    offline(vms).detach("--mount shared:/src tiny")
    pid = vms.sh("vclust run -- sh -c 'while :; do :; done >/dev/null 2>&1 & echo $!'").out
    vms.sh("vclust run -- vclust:unmount")
    held = vms.sh(f"vclust run -- cat {HELD}/cgroup.procs {HELD}/cgroup.events").out
    assert held == f"{pid}populated 1\nfrozen 1\n"
    vms.sh(f"vclust run -- vclust:resume {time.time()}")
    vms.sh(f"vclust run -- sh -c 'ls /src/file && test ! -e {HELD}' && vclust cancel")
