"""Shared directories, on Debian's own kernel and on Linux 6.12."""

import random
import stat

import pytest

from tests.support import kernels
from tests.support.guests import offline


@pytest.fixture(params=["default", "6.12"])
def new(request, vms):
    """The options for a cluster with that kernel."""
    return f"--kernel {kernels.newer()}" if request.param == "6.12" else ""


@pytest.mark.parametrize("start", ["", pytest.param("--cold", marks=pytest.mark.slow)])
def test_mounts_are_shared_both_ways_and_ro_is_enforced_by_the_host(vms, new, start):
    data = random.Random(2).randbytes(2 << 20)
    vms.write("a,b: c/data", data)
    vms.write("fixed/file", "kept\n")
    script = """
        cp "/my src/data" "/my src/copy$VCLUST_RANK" && cat "/my src/ro/file" &&
        ! touch "/my src/ro/new" && mount -o remount,rw any "/my src/ro" &&
        ! rm "/my src/ro/file"
    """
    mounts = "--mount 'fixed:/my src/ro:ro' --mount 'a,b: c:/my src'"
    found = vms.lines(f"vclust run --new tiny:2 {new} {start} {mounts} -- sh -c '{script}'")
    assert found == ["vm0: kept", "vm1: kept"]
    for rank in range(2):
        copy = vms.home / f"a,b: c/copy{rank}"
        assert (copy.read_bytes() == data, copy.stat().st_uid) == (True, vms.account.uid)
    assert [path.name for path in (vms.home / "fixed").iterdir()] == ["file"]


def test_vms_that_append_to_one_file_lose_no_line_also_after_a_checkpoint(vms, new):
    vms.write("d/log", "")
    append = "vclust run -- sh -c 'for i in $(seq 50); do echo $VCLUST_RANK $i >>/d/log; done'"
    vms.write("job", f"set -e; {append}; vclust ckpt --continue ck; {append}")
    offline(vms).sh(f"vclust alloc {new} --mount d:/d tiny:2 -- sh job")
    lines = [f"{rank} {number + 1}" for rank in range(2) for number in range(50)]
    assert sorted((vms.home / "d/log").read_text().splitlines()) == sorted(2 * lines)


def test_a_guest_cannot_make_a_set_id_program_and_set_gid_directories_work(vms, new):
    vms.sh("mkdir -m 2775 d")
    script = """
        cd /d; touch uid gid; ! chmod 4755 uid && ! chmod 2755 gid && chmod 755 uid &&
        mkdir inner other && chmod 2750 inner && chmod g-s other &&
        cp /.vclust/bin/busybox /x && chmod 6755 /x &&
        { cp -p /x copied; tar -cC / x | tar -x; true; }
    """
    vms.sh(f"vclust run --new tiny {new} --mount d:/d -- sh -c '{script}'")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in vms.home.glob("d/*")}
    assert [modes.pop(name) for name in ("inner", "other", "uid")] == [0o2750, 0o755, 0o755]
    assert [mode & 0o6000 for mode in modes.values()] == [0] * len(modes)


def test_the_most_mounts_work_and_a_mount_that_fails_is_named(imaged):
    imaged.write("d/file", "x")
    mounts = " ".join(f"--mount d:/m{index}" for index in range(16))
    assert imaged.sh(f"vclust run --new tiny {mounts} -- sh -c 'cat /m*/file'").out == "x" * 16
    error = imaged.sh(f"vclust run --new tiny {mounts.replace('/m9', '/init')} -- true", 125).err
    assert "vm0 failed to start: cannot make the mount point /init" in error
    assert "warm start failed" not in error


def test_a_read_only_share_for_virtiofs_is_so_throughout(user):
    user.write(
        "try.py",
        """
import os, subprocess
from vclust.node.vm.virtiofs import _read_only
script = 'for d in . "a b" "a b/c"; do test -d "share/$d" && ! touch "share/$d/new" || exit; done'
guard = ["unshare", "--map-root-user", "--mount", *_read_only(os.path.abspath("share"))]
subprocess.run([*guard, "sh", "-c", script], check=True)
""",
    )
    user.write("mounts", 'for d; do mkdir -p "$d" && mount -t tmpfs -o nosuid x "$d"; done')
    inside = 'sh mounts "share/a b/covered" "share/a b" "share/a b/c" && python try.py'
    user.sh(f"unshare --map-current-user --keep-caps --mount sh -c '{inside}'")
