"""What a job needs stays while it does, and what it has written goes with it."""

import fcntl
import os

import pytest

from tests.support.guests import boot_sector_disk, offline, templates
from tests.support.user import eventually, processes

ALONE = "--exclusive --core-set 0"


def test_a_pending_job_keeps_its_image_from_delete_and_gc(bare):
    blocker = bare.detach(f"{ALONE} host")
    job = bare.sh(f"vclust batch {ALONE} quick -- true").out.strip()
    assert "a job keeps its files" in bare.sh("vclust image delete bare && vclust gc --all").err
    bare.sh(f"vclust cancel {blocker} && vclust wait {job} && vclust gc")
    assert not list(bare.home.glob(".local/share/vclust/images/**/*.qcow2"))


def test_a_pending_job_keeps_its_tiny_from_the_caches_trim(first_use, user):
    user.sh(f"cp -a {first_use.root}/cache $XDG_CACHE_HOME")
    blocker = user.detach(f"{ALONE} host")
    job = user.sh(f"vclust batch {ALONE} tiny -- true").out.strip()
    trim = """
from vclust.config.settings import load_settings
from vclust.images.cache import Cache
caches = [Cache(load_settings(), kind) for kind in ("kernels", "images")]
for cache in caches:
    cache.trim(0)
print([len([*cache._root.glob("[!.]*")]) for cache in caches])"""
    age = "touch -d yesterday $XDG_CACHE_HOME/vclust/*/*"
    user.sh(age)
    assert user.python(trim) == "[1, 1]\n"
    user.sh(f"vclust cancel {job} {blocker}; {age}")
    assert user.python(trim) == "[0, 0]\n"


def test_a_guests_disk_goes_with_a_killed_node_agent(bare):
    bare.detach("quick")
    (qemu,) = processes("qemu", "-name")
    written = [os.readlink(fd) for fd in os.scandir(f"/proc/{qemu.pid}/fd")]
    assert [path for path in written if path.startswith(str(bare.local))]
    (launcher,), (node,) = processes("vclust.launcher"), processes("vclust.node")
    for process in (launcher, node):
        process.suspend()
    for process in (launcher, node):
        process.kill()
    eventually(lambda: not processes("qemu", "-name"))
    left = [path.name for path in bare.local.glob("clusters/**/*") if path.is_file()]
    assert left == ["cluster.json"]
    bare.sh("vclust gc")


def test_a_revisions_number_is_never_given_again(bare):
    assert bare.sh("vclust image delete bare; vclust image import bare.raw bare").out == "bare@2\n"


def test_a_file_that_is_no_disk_is_imported_only_as_stated_raw(user):
    user.write("README.md", "# Notes\n" * 200)
    assert "is no disk" in offline(user).sh("vclust image import README.md x", 2).err
    user.sh("vclust image import --format raw README.md x")
    user.sh("truncate -s 2M fs; /usr/sbin/mke2fs -q fs && vclust image import fs x")


def test_a_disk_that_another_program_writes_is_neither_imported_nor_attached(bare):
    bare.write("disk", boot_sector_disk())
    templates(bare, "t: {inherits: quick, persistent-drives: ['~/disk']}")
    other = bare.start("exec qemu-io -f raw disk")
    other.stdout.read(1)
    assert "another program is writing" in bare.sh("vclust image import disk x", 2).err
    assert "another program holds the drive" in bare.sh("vclust alloc t -- true", 125).err
    other.communicate(b"quit\n")
    assert "lock" in bare.sh("vclust alloc t -- qemu-io -f raw -c quit disk", 1).err
    bare.sh("vclust image import disk x")


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_drive_with_a_lock_of_either_kind_is_refused(bare, lock):
    templates(bare, "t: {inherits: quick, persistent-drives: ['~/disk']}")
    with bare.write("disk", boot_sector_disk()).open("r+b") as file:
        lock(file, fcntl.LOCK_EX)
        assert "another program holds the drive" in bare.sh("vclust alloc t -- true", 125).err


def test_a_job_whose_vm_with_a_drive_is_killed_fails_and_says_so(bare):
    bare.write("disk", boot_sector_disk())
    templates(bare, "t: {inherits: quick, persistent-drives: ['~/disk']}")
    client = bare.start("exec vclust alloc t,host -- sh -c 'echo; read line'")
    client.stdout.readline()
    processes("qemu", "-name")[0].kill()
    client.stderr.readline()
    assert b"vm0 was not shut down in order" in client.communicate(b"\n", 60)[1]
    assert client.returncode == 125


@pytest.mark.parametrize(("nat", "netdev"), [("yes", "restrict=on"), ("user", "restrict=off")])
def test_without_passt_a_guest_has_nat_only_if_its_template_asks_for_qemus(bare, nat, netdev):
    """The guest is a boot sector, which sends nothing, in a network namespace of its own."""
    bare.configure("grace-period: 1\n")
    templates(bare, f"t: {{inherits: quick, nat: {nat}}}")
    hide = "mount --bind /dev/null /usr/bin/passt && exec vclust alloc t -- sh -c 'echo; cat'"
    client = bare.start(f'exec unshare --map-current-user --keep-caps --mount --net sh -c "{hide}"')
    client.stdout.readline()
    assert any(netdev in word for word in processes("qemu", "-name")[0].cmdline())
    assert (b"passt is not installed" in client.communicate(timeout=60)[1]) == (nat == "yes")


def test_a_python_program_hears_of_a_drive_that_may_lack_data(bare):
    bare.write("disk", boot_sector_disk())
    templates(bare, "t: {inherits: quick, persistent-drives: ['~/disk']}")
    bare.python("""
import psutil, pytest, vclust
with pytest.raises(vclust.VclustError, match="not shut down in order"), vclust.allocate("t,host"):
    (qemu,) = (it for it in psutil.Process().children(True) if "qemu" in it.name())
    qemu.kill()
    qemu.wait()
""")
