"""A checkpoint unmounts 9p shares. No write may go to the mount point that this lays bare."""

import time

import pytest

from tests.support.guests import with_9p
from tests.support.user import eventually

TOOL = "/.vclust/bin/busybox"
# In the place of a guest's busybox. The agent calls it by that name to unmount, /b before /a.
UMOUNT = """#!/busybox sh
[ "${0##*/}" = busybox ] || exec /busybox "${0##*/}" "$@"
tag=$(grep " $1 9p " /proc/mounts | cut -d" " -f1)
/busybox umount "$1"
[ "$1" != /b ] || . /a/meanwhile
"""
STALL = "touch /a/stalled; until ls /a | grep -q go; do usleep 100000; done"


@pytest.fixture
def shared(vms):
    """A VM with /a and /b through 9p. It runs a/meanwhile once it has unmounted /b."""
    vms.write("a/busybox", UMOUNT)
    vms.write("b/file", "")
    job = with_9p(vms).detach("--mount a:/a --mount b:/b tiny")
    vms.sh(f"vclust run -- sh -ec 'cp {TOOL} /; cp /a/busybox /new; chmod +x /new; mv /new {TOOL}'")
    yield vms
    vms.sh(f"vclust cancel {job}")


def interrupt_checkpoint(user):
    user.write("a/meanwhile", STALL)
    client = user.start("exec vclust ckpt ck")
    eventually((user.home / "a/stalled").exists)
    client.kill()
    eventually(lambda: not (user.home / "ck").exists())


def test_commands_and_checkpoints_wait_for_the_mounts_after_an_interrupted_checkpoint(shared):
    interrupt_checkpoint(shared)
    writer = shared.start("exec vclust run -- mkdir /b/made")
    assert b"vm0 is getting its mounts back" in writer.stderr.readline()
    again = shared.start("exec vclust ckpt --continue ck")
    eventually((shared.home / "ck").exists)
    time.sleep(1.5)  # in which it would unmount /a, and forget /b, if it did not wait
    shared.write("a/go", "")
    for process in (writer, again):
        said = process.communicate(timeout=60)[1]
        assert process.returncode == 0, said
    assert (shared.home / "b/made").is_dir()
    assert shared.sh("vclust run -- ls /b").out.split() == ["file", "made"]


def test_a_share_that_cannot_be_mounted_again_leaves_its_place_read_only(shared):
    shared.write("a/meanwhile", "mkdir /taken; mount -t 9p -o trans=virtio $tag /taken")
    said = shared.sh("vclust ckpt ck", 2).err
    assert "cannot mount /b" in said
    assert "Read-only file system" in shared.sh("vclust run -- touch /a/kept /b/lost", 1).err
    assert (shared.home / "a/kept").exists()


@pytest.mark.slow
def test_a_reset_brings_the_mounts_back_when_an_unmounting_never_ends(shared):
    interrupt_checkpoint(shared)
    shared.sh("vclust reset vm0 && vclust run -- mkdir /b/made && vclust ckpt --continue ck")
    assert (shared.home / "b/made").is_dir()


@pytest.mark.slow
def test_a_reboot_during_a_checkpoint_fails_it_and_leaves_the_vm_whole(shared):
    shared.write("a/meanwhile", "reboot -f")
    assert "vm0" in shared.sh("vclust ckpt ck", 2).err
    shared.sh("vclust run -- mkdir /b/made && vclust ckpt --continue ck")
    assert (shared.home / "b/made").is_dir()
