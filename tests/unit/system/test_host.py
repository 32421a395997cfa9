"""This host's resources. Limits that the machine lacks are laid out as files."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from vclust.model.errors import VclustError
from vclust.system import files, processes
from vclust.system.handles import Handle
from vclust.system.machine import resources
from vclust.system.records import read_record

GIB = 1 << 30


def lay_out(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_cgroup_v2_a_parents_limit_holds_when_the_leafs_is_max(tmp_path):
    lay_out(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step",
            "proc/self/mountinfo": "1 0 0:1 / /cg rw shared:9 - cgroup2 cgroup2 rw",
            "cg/job/step/memory.max": "max",
            "cg/job/memory.max": 2 * GIB,
            "cg/job/memory.current": 300,
            "cg/job/memory.stat": "anon 100\nactive_file 150\ninactive_file 50",
        },
    )
    assert list(resources.cgroup_headroom(tmp_path)) == [2 * GIB - 100]


def test_cgroup_v1_inside_a_container(tmp_path):
    lay_out(
        tmp_path,
        {
            "proc/self/cgroup": "5:cpu:/box\n4:memory:/box",
            "proc/self/mountinfo": "1 0 0:1 /box /cg/memory rw - cgroup cgroup rw,memory",
            "cg/memory/memory.limit_in_bytes": GIB,
            "cg/memory/memory.usage_in_bytes": 30,
            "cg/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20",
        },
    )
    assert list(resources.cgroup_headroom(tmp_path)) == [GIB - 10]


@pytest.mark.parametrize("has_pidfd", [True, False])
def test_a_handle_never_signals_another_process_with_its_pid(has_pidfd, monkeypatch):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open")
    with subprocess.Popen(["sleep", "60"]) as child:
        handle = Handle.of(child.pid)
        Handle(child.pid, handle.start_time - 1).send_signal(9)
        handle.send_signal(15)
        handle.wait(time.monotonic() + 10)
        assert not handle.alive
    assert child.returncode == -15


def test_a_handle_has_the_kernels_start_time_also_if_the_clock_is_set_meanwhile(monkeypatch):
    """That is what records of release 0.1.0 hold."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    assert Handle.of(os.getpid()).start_time == ticks
    real, before_the_step = psutil.boot_time, [psutil.boot_time() - 3600]
    monkeypatch.setattr(
        psutil, "boot_time", lambda: before_the_step.pop() if before_the_step else real()
    )
    assert Handle.of(os.getpid()).start_time == ticks


def test_a_clusters_processes_are_found_by_descent_and_by_mark_and_then_ended():
    cluster, script = os.urandom(8).hex(), "setsid sh -c 'echo $$; exec sleep 60' & wait"
    env = {"PATH": os.environ["PATH"], processes.SESSION_MARK: cluster}
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, env=env) as shell:
        root, detached = Handle.of(shell.pid), Handle.of(int(shell.stdout.readline()))
        assert processes.family(root, own_session_only=True) == {root}
        assert processes.family(root, own_session_only=False) == {root, detached}
        assert processes.marked(cluster, os.getsid(0)) == {root}
        processes.terminate(lambda: processes.family(root, own_session_only=False), 5)
        assert not root.alive  # though it has not been reaped yet
        assert not detached.alive


TIED = """
import signal
print(flush=True)
count = 0
while signal.sigtimedwait([signal.SIGRTMIN], 0.5 if count else 20):  # these are not merged
    count += 1
print(count)
"""
OWNER = """
import os, signal, subprocess, sys, threading
from vclust.batch.slurm.request.death_signal import Lifeline

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
with Lifeline() as line:
    child = subprocess.Popen([sys.executable, "-c", sys.argv[1]], pass_fds=[line.fd])
    line.tie(child.pid, signal.SIGRTMIN)
if not os.fork():
    os.close(1)
    os._exit(len(sys.stdin.read()))
for _ in range(8):
    threading.Thread(target=signal.pause).start()
print(flush=True)
"""


def test_a_child_gets_one_signal_from_a_killed_owner_with_threads_and_a_fork():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER, TIED], **pipes) as owner:
        assert owner.stdout.read(2) == b"\n\n"
        owner.send_signal(signal.SIGKILL)
        assert owner.stdout.read() == b"1\n"


def test_a_record_from_a_later_release_is_refused_and_a_torn_one_is_absent(tmp_path):
    (tmp_path / "r").write_text('{"format": 2}')
    with pytest.raises(VclustError, match="later vclust"):
        read_record(tmp_path / "r", dict)
    (tmp_path / "r").write_text('{"format": 1, "a"')
    assert read_record(tmp_path / "r", dict) is None


def test_a_lock_that_was_given_up_on_is_not_kept(tmp_path):
    with files.locked(tmp_path / "lock", 0, "the first"):
        second = files.locked(tmp_path / "lock", 0.05, "the holder")
        with pytest.raises(VclustError, match="waiting for the holder"):
            second.__enter__()
    with files.locked(tmp_path / "lock", 10, "the one that gave up"):
        pass
