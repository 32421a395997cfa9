"""Shared directories. 9p and virtiofs are held to the same behaviour."""

import random
import shutil
import stat
from typing import NamedTuple

import pytest

from tests.support import current_qemu, kernels, rhel_qemu
from tests.support.guests import NO_USER_NAMESPACES, offline, with_9p
from tests.support.user import eventually, processes


class Kind(NamedTuple):
    file_system: str
    kernel: str
    prefix: str  # for a command
    is_old: bool  # it cannot be cloned or saved

    @property
    def cluster(self):
        return f"{self.kernel} tiny"

    @property
    def new(self):
        return f"{self.kernel} --new tiny"


_SLOW = ("9p on 6.12", "virtiofs on 6.12", "virtiofs on this machine's QEMU")


@pytest.fixture(
    params=[
        *("9p", "virtiofs", "virtiofs without user namespaces"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in _SLOW),
    ]
)
def kind(request, vms):
    name, is_old = request.param, False
    if name.startswith("9p"):
        with_9p(vms)
    elif "this machine" in name:
        rhel_qemu.install(vms)
        is_old = not shutil.which("/usr/libexec/virtiofsd")  # Debian 12 has the one in C
    else:
        vms.env |= current_qemu.environment()
    offline(vms)
    kernel = f"--kernel {kernels.newer()}" if "6.12" in name else ""
    return Kind(name.split()[0], kernel, NO_USER_NAMESPACES if "without" in name else "", is_old)


@pytest.mark.parametrize("start", ["", pytest.param("--cold", marks=pytest.mark.slow)])
def test_mounts_are_shared_both_ways_and_ro_is_enforced_by_the_host(vms, kind, start):
    data = random.Random(2).randbytes(2 << 20)
    vms.write("a,b: c/data", data)
    vms.write("fixed/file", "kept\n")
    script = """
        cp "/my src/data" "/my src/copy$VCLUST_RANK" && cat "/my src/ro/file" &&
        ! touch "/my src/ro/new" && mount -o remount,rw any "/my src/ro" &&
        ! rm "/my src/ro/file"
    """
    mounts = "--mount 'fixed:/my src/ro:ro' --mount 'a,b: c:/my src'"
    run = f"{kind.prefix} vclust run {kind.new}:2 {start} {mounts}"
    found = vms.lines(f"{run} -- sh -c '{script}'")
    assert found == ["vm0: kept", "vm1: kept"]
    for rank in range(2):
        copy = vms.home / f"a,b: c/copy{rank}"
        assert (copy.read_bytes() == data, copy.stat().st_uid) == (True, vms.account.uid)
    assert [path.name for path in (vms.home / "fixed").iterdir()] == ["file"]


def test_vms_that_append_to_one_file_lose_no_line_also_after_a_checkpoint(vms, kind):
    vms.write("d/log", "")
    append = "vclust run -- sh -c 'for i in $(seq 50); do echo $VCLUST_RANK $i >>/d/log; done'"
    save = "! vclust ckpt ck" if kind.is_old else "vclust ckpt --continue ck"
    vms.write("job", f"set -e; {append}; {save}; {append}")
    vms.sh(f"{kind.prefix} vclust alloc --mount d:/d {kind.cluster}:2 -- sh job")
    lines = [f"{rank} {number + 1}" for rank in range(2) for number in range(50)]
    assert sorted((vms.home / "d/log").read_text().splitlines()) == sorted(2 * lines)


def test_a_guest_cannot_make_a_set_id_program_and_set_gid_directories_work(vms, kind):
    vms.sh("mkdir -m 2775 d")
    script = """
        cd /d; touch uid gid; ! chmod 4755 uid && ! chmod 2755 gid && chmod 755 uid &&
        mkdir inner other && chmod 2750 inner && chmod g-s other &&
        cp /.vclust/bin/busybox /x && chmod 6755 /x &&
        { cp -p /x copied; tar -cC / x | tar -x; true; }
    """
    vms.sh(f"{kind.prefix} vclust run {kind.new} --mount d:/d -- sh -c '{script}'")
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


def test_a_read_only_share_is_so_throughout(vms, kind):
    vms.write("mounts", 'for d; do mkdir -p "$d" && mount -t tmpfs -o nosuid x "$d"; done')
    vms.write(
        "inner",
        """mount -o remount,rw /s
        for d in . "a b" "a b/c"; do test -d "/s/$d" && ! touch "/s/$d/new" || exit; done""",
    )
    run = f"{kind.prefix} vclust run {kind.new} --mount share:/s:ro -- sh <inner"
    vms.write("outer", f'sh mounts "share/a b/covered" "share/a b" "share/a b/c" && {run}')
    vms.sh("unshare --map-current-user --keep-caps --mount sh outer")


def test_files_are_the_users_and_a_command_sees_what_was_written_before_it(vms, kind):
    vms.write("d/theirs", "1\n", 0o600)
    script = """set -e
        vclust run --user $(id -un) -- sh -ec 'cd /d; stat -c %u:%g theirs; mkdir a; echo >a/own'
        vclust run -- sh -ec 'cd /d; echo >roots; chown 0:0 roots; tar -cC / etc | tar -x; sync'
        vclust run --user nobody -- sh -c '! cat /d/theirs' 2>/dev/null
        for n in 22 333 4444; do echo $n >new; mv new d/theirs; vclust run -- cat /d/theirs; done
        echo 5 >>d/theirs; vclust run -- sh -c 'cat /d/theirs; grep -o " /d [^ ]*" /proc/mounts'
    """
    vms.write("job", script)
    found = vms.sh(f"{kind.prefix} vclust alloc {kind.cluster} --mount d:/d -- sh job")
    owner = vms.account.uid, vms.account.gid
    assert found.out.split() == [
        *("{}:{}".format(*owner), "22", "333", "4444", "4444", "5", "/d", kind.file_system)
    ]
    assert ("boots cold" in found.err) == kind.is_old
    assert {(it.stat().st_uid, it.stat().st_gid) for it in vms.home.glob("d/*")} == {owner}


def test_virtiofs_keeps_an_open_file_through_a_checkpoint_whatever_else_was_deleted(vms):
    offline(vms).env |= current_qemu.environment()
    vms.write("d/gone", "")
    vms.detach("tiny --mount d:/d")
    writer = "cd /d; mkfifo /go; (echo 1; cat /go) <gone >log 2>&1 &"
    vms.sh(f"vclust run -- sh -c '{writer}'; vclust ckpt ck; rm d/gone")
    go = "echo 2 >/go; until grep -q 2 /d/log; do usleep 50000; done; ls /d"
    found = vms.sh(f"vclust alloc -r ck -- vclust run --timeout 60 -- sh -c '{go}'")
    assert (found.out, (vms.home / "d/log").read_text()) == ("log\n", "1\n2\n")
    error = vms.sh("VCLUST_VIRTIOFSD=/none vclust alloc -r ck -- true", 2).err
    assert "was saved with mounts through virtiofs, and this host has no /none" in error


@pytest.mark.slow
def test_virtiofs_serves_more_files_than_it_can_have_open(vms):
    vms.env |= current_qemu.environment()
    vms.sh("for d in $(seq 60); do mkdir -p d/$d; (cd d/$d; touch $(seq 200)); done")
    run = "vclust run --new tiny --mount d:/d -- find /d -type f -size 0"
    assert len(vms.lines(f"ulimit -n 4096; {run}")) == 12_000


def test_a_vm_fails_with_its_virtiofsd_and_starts_again(vms):
    vms.env |= current_qemu.environment()
    vms.write("d/file", "kept\n")
    job = offline(vms).detach("--mount d:/d --boot-timeout 110 tiny,host")
    processes("virtiofsd", "--fd=")[0].kill()
    eventually(lambda: vms.job(job)["vms"][0]["state"] == "failed")
    assert "virtiofsd for /d was killed" in vms.sh("vclust run -w vm0 -- cat /d/file", 125).err
    assert vms.lines("vclust vm start vm0; vclust run -w vm0 -- cat /d/file") == ["kept"]
    vms.sh("vclust cancel")


def test_without_a_sandbox_virtiofsd_can_name_nothing_outside_a_directory(user):
    """No guest's kernel sends such names unless it is changed, so a program stands for both."""
    user.write("share/inner/file", "")
    user.write("outside", "")
    user.write(
        "daemon.py",
        """
import os
here = os.open("share", os.O_PATH)
os.symlink("..", "link", dir_fd=here)
for name in ("../outside", "..", "link/outside", os.path.abspath("outside"), "inner"):
    for call in (
        lambda: os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=here),
        lambda: os.link(name, "twin", src_dir_fd=here, dst_dir_fd=here),
        lambda: os.rename("link", name, src_dir_fd=here, dst_dir_fd=here),
        lambda: os.mkdir(name, dir_fd=here),
        lambda: os.mkfifo(name, dir_fd=here),
        lambda: os.symlink("x", name, dir_fd=here),
        lambda: os.unlink(name, dir_fd=here),
    ):
        try:
            call()
            print("done", end=" ")
        except OSError as error:
            print(error.errno, end=" ")
    print()
""",
    )
    said = user.python("""
import asyncio, subprocess
from vclust.node.vm.shares.guard import ShareGuard
from vclust.node.vm.shares.seccomp import Policy
async def main():
    with ShareGuard(Policy(True, True)).starting() as confine:
        child = subprocess.Popen(["python", "daemon.py"], preexec_fn=confine)
    await asyncio.to_thread(child.wait)
asyncio.run(main())
""")
    assert [row.split() for row in said.splitlines()] == [
        *[["13"] * 7] * 4,
        ["done", "1", "21", "17", "17", "17", "21"],
    ]
