"""cgroup v2, hardware threads and memory nodes, which only a guest has here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.user import BIN

# Two sockets of one core with two threads, each with half of the memory. One thread runs all
# four CPUs, which on a busy machine would otherwise spin for each other.
TOPOLOGY = """#!/bin/bash
case " $* " in *" -kernel "*)
    set -- "${@/,memory-backend=ram/}"
    set -- "${@/size=1024M/size=512M}"
    set -- "${@/tb-size=32/tb-size=512,thread=single}"
    set -- "$@" -smp 4,sockets=2,cores=1,threads=2 -global x86_64-cpu.vendor=GenuineIntel \\
        -object memory-backend-ram,id=more,size=512M \\
        -numa node,cpus=0-1,memdev=ram -numa node,cpus=2-3,memdev=more
esac
exec qemu-system-x86_64 "$@"
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_job_gets_whole_cores_and_their_memory_and_escapes_no_limit(installation, tmp_path):
    assert sys.base_prefix == "/usr", "the guest borrows this machine's /usr, Python included"
    etc = tmp_path / "shared/etc"
    (etc / "sudoers.d").mkdir(parents=True)
    for name in ("pam.d", "security", "sudoers", "ld.so.cache"):
        subprocess.run(["cp", "-a", f"/etc/{name}", etc], check=True)
    (etc / "passwd").write_text("root:x:0:0::/:/bin/sh\nalice:x:61001:61001::/home/alice:/bin/sh\n")
    (etc / "group").write_text("root:x:0:\nalice:x:61001:\n")
    (etc / "shadow").write_text("root:*:20000::::::\nalice:*:20000::::::\n")
    shutil.copy(Path(__file__).with_name("in_guest.sh"), etc.parent)
    (tmp_path / "config/vclust").mkdir(parents=True)
    (tmp_path / "config/vclust/config.yaml").write_text("etcd-idle-time: 0.5\nboot-timeout: 200\n")
    (tmp_path / "config/vclust/batch.yaml").write_text("type: local\n")
    (tmp_path / "qemu").write_text(TOPOLOGY)
    (tmp_path / "qemu").chmod(0o755)
    places = [f"XDG_{name.upper()}_HOME={tmp_path}/{name}" for name in ("config", "cache", "state")]
    places += [f"VCLUST_LOCAL_DIR={tmp_path}/local", f"VCLUST_QEMU={tmp_path}/qemu"]
    shares = {etc.parent: "/shared", "/usr": "/shared-usr", installation: "/shared-vclust"}
    argv = ["env", *places, BIN / "vclust", "run", "--new", "tiny", "--cold", "-c4"]
    argv += [f"--mount={host}:{guest}:ro" for host, guest in shares.items()]
    argv += ["--mem-per-cpu=256M", "--timeout=1100", "--", "sh", "/shared/in_guest.sh"]
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert dict(line.split("=") for line in result.stdout.splitlines()) == {
        "first parent": "/sys/fs/cgroup/user.slice",
        "first cpuset.cpus": "0-3",
        "first cpuset.mems": "0-1",
        "first memory.max": str(2 * (16 + 12) + 256 << 20),
        "first greedy": "137",
        "vm0: cpus": "0,1",
        "vm0: memory": "bind:0",
        "vm1: cpus": "2,3",
        "vm1: memory": "bind:1",
        "second parent": "/sys/fs/cgroup/user.slice",
        "second cpuset.cpus": "2-3",
        "second cpuset.mems": "1",
        "second memory.max": str(100 + 12 + 256 << 20),
        "capped.scope parent": "/sys/fs/cgroup/user.slice/capped.scope",
        "manager/app parent": "/sys/fs/cgroup/user.slice/manager/app",
        "left cgroups": "0",
        "left processes": "0",
    }
