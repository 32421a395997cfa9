"""Kernel work on a real build, which has debug information and KASLR."""

import re

import pytest

from tests.support import kernels
from tests.support.guests import offline
from tests.support.user import eventually

from .debuggers import PANIC, gdb, gdb_lines, stop_at

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def tree():
    return kernels.built()


def test_gdb_stops_at_a_function_and_modprobe_finds_the_modules(tree, user):
    line = gdb_lines(offline(user).sh(f"vclust alloc -d tiny --kernel {tree} --gdb").err)["vm0"]
    trigger = "sh -c 'modprobe ext4 && modprobe dummy && sync && ls /sys/class/net'"
    said, output = stop_at(user, line, "ksys_sync", "vm0", trigger, "backtrace")
    assert re.search(r"Breakpoint 1, ksys_sync .*fs/sync.c:\d+", said) and "do_syscall_64" in said
    assert "dummy0" in output
    user.sh("vclust cancel")


def test_gdb_and_crash_find_the_line_of_a_panic_in_a_dump(tree, user):
    job = offline(user).detach(f"tiny --kernel {tree} --on-panic pause")
    assert user.sh(f"vclust run -- {PANIC}", None).returncode
    eventually(lambda: user.job(job)["vms"][0]["state"] != "running")
    advice = re.search("tell gdb: (.*) vmlinux", user.sh("vclust vm dump vm0 core").err)
    load = advice[1] if advice else "symbol-file"  # KASLR can draw the usual place
    user.sh("vclust cancel")
    stack = user.sh(gdb("gdb -c core", f"{load} {tree}/vmlinux", "backtrace")).out
    assert re.search(r"sysrq_handle_crash .*sysrq.c:\d+", stack), stack
    said = user.sh(f"crash -s {tree}/vmlinux core", feed=b"sys\nbt\nps\nmod\nquit\n").out
    for expected in ("sysrq triggered crash", "write_sysrq_trigger", "kthreadd", "virtio_net"):
        assert expected in said
