"""The repository, and guests that need no operating system."""

import os
import shutil

import pytest

from tests.support.containers import entry, write_image
from tests.support.guests import boot_sector_disk, offline, templates
from tests.support.user import eventually, processes


def revisions(user, name):
    return [it["revision"] for it in user.json(f"vclust image show --json {name}")["revisions"]]


def stored(user):
    return list(user.home.glob(".local/share/vclust/images/**/*.qcow2"))


def test_revisions_keep_their_content_whatever_else_is_deleted(bare):
    assert bare.sh("vclust image resize bare +1M").out == "bare@2\n"
    bare.sh("vclust image export bare@1 'a,b: c.qcow2'; vclust image delete bare@1")
    bare.sh("vclust image export bare big.raw")
    assert (bare.home / "big.raw").read_bytes() == boot_sector_disk(b"payload") + bytes(1 << 20)
    bare.sh("vclust image import 'a,b: c.qcow2' bare; vclust image delete bare@3")
    assert bare.sh("vclust image import 'a,b: c.qcow2' bare").out == "bare@4\n"
    bare.sh("vclust image export bare again.img && cmp again.img bare.raw")
    (listed,) = bare.json("vclust image list --json")
    assert (listed["name"], listed["revision"], listed["size"]) == ("bare", 4, 1 << 20)
    bare.sh("vclust image delete bare")
    assert stored(bare) == []


def test_images_and_templates_are_shown_with_where_they_come_from(bare):
    path = bare.write(
        ".config/vclust/templates.yaml",
        "base: {image: bare, cpus: 2}\n"
        "child: {inherits: base, description: Mine}\n"
        "bad: {image: bare, cpu: 2}\n",
    )

    def rows(command):
        return [row.split() for row in bare.sh(f"vclust {command}").out.splitlines()]

    assert rows("image list")[1][:5] == ["bare", "1", "user", "1", "MiB"]
    assert rows("image show bare")[-1][-3:] == ["imported", "from", "bare.raw"]
    listed = {row[0]: " ".join(row[1:]) for row in rows("template list")}
    assert (listed["child"], listed["bare"]) == (f"bare {path} Mine", "bare image -")
    assert "has a fault" in listed["bad"]
    assert ["cpus", "2", "base", f"{path}:1"] in rows("template show child")
    (problem,) = bare.json("vclust template show --json bad")["problems"]
    assert problem == f"{path}:3: bad: cpu: vclust has no such key. Did you mean 'cpus'?"


def test_imports_that_race_each_get_a_revision(bare):
    bare.sh("for n in 1 2 3 4; do vclust image import bare.raw bare & done; wait")
    assert revisions(bare, "bare") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("making", "cause"),
    [
        ("qemu-img create -f qcow2 -b bare.raw -F raw f", "points at a backing file"),
        ("qemu-img create -f qcow2 -o data_file=data f 1M", "points at an external data file"),
        ("qemu-img create -f vmdk -o subformat=monolithicFlat f 1M", "neither qcow2 nor raw"),
        ("qemu-img convert -O qcow2 bare.raw f; truncate -s 256K f", "damaged or cut short"),
        ("qemu-img convert -O qcow2 bare.raw f; truncate -s -999 f", "damaged or cut short"),
        ("qemu-img create -f qcow2 f 65T", "past the limit"),
        ("gzip <bare.raw >f", "Unpack it first"),
        ("echo '<!DOCTYPE html>' >f", "web page"),
        ("mkfifo f", "not a file"),
    ],
)
def test_a_file_that_is_not_one_whole_disk_is_refused(bare, making, cause):
    assert cause in bare.sh(f"{making}; vclust image import f other", 2).err
    assert len(stored(bare)) == 1


def test_a_bad_request_or_a_failed_write_changes_nothing(bare):
    for command, cause in (
        ("import bare.raw ../x", "cannot name an image"),
        ("export bare bare.raw", "--force"),
        ("resize bare 1M", "shrinking"),
        ("delete bare@7", "It has 1"),
        ("show bar", "Did you mean 'bare'"),
    ):
        assert cause in bare.sh(f"vclust image {command}", 2).err
    bare.sh(
        "head -c 9M /dev/urandom >big; ulimit -f 4096; vclust image import --format raw big bare",
        125,
    )
    assert (revisions(bare, "bare"), len(stored(bare))) == ([1], 1)
    assert not list(bare.home.glob(".local/share/vclust/images/.staging/*"))


def test_the_sites_images_are_read_only_and_a_save_of_one_stands_alone(bare):
    bare.sh("umask 077; vclust image import --site bare.raw shared")
    assert all(path.stat().st_mode & 0o004 for path in (bare.home / "site").glob("shared/**/*"))
    assert "--site" in bare.sh("vclust image delete shared", 2).err
    templates(bare, "t: {inherits: quick, image: 'site:shared'}")
    bare.sh("vclust alloc t -- vclust save; vclust image delete --site shared; rm -rf site")
    bare.sh("vclust image export shared out.raw && cmp out.raw bare.raw")


def test_a_name_may_begin_with_its_repository_as_in_pcocc(bare):
    write_image(bare.home / "layout", [entry("file")])
    script = """set -e; vclust image import -t raw bare.raw user:mine
        vclust image import oci:layout:latest global:shared"""
    assert bare.sh(script).out == "mine@1\nshared@1\n"
    listed = {it["name"]: it["repository"] for it in bare.json("vclust image list --json")}
    assert listed == {"bare": "user", "mine": "user", "shared": "site"}
    assert "Leave one out" in bare.sh("vclust image import --site bare.raw user:x", 2).err
    assert "no repository 'ours'" in bare.sh("vclust image import bare.raw ours:x", 2).err
    assert "no image" in bare.sh("vclust image delete --site user:shared", 2).err
    saves = bare.sh("vclust alloc quick -- sh -c 'vclust save -d user:b; vclust save -d site:b'", 2)
    assert (saves.out, "your own repository" in saves.err) == ("b@1\n", True)


def test_a_running_vm_keeps_its_deleted_image_and_many_saves_are_merged(bare):
    job = bare.detach("quick")
    assert "a job keeps its files" in bare.sh("vclust image delete bare; vclust gc").err
    assert stored(bare)
    bare.sh("for n in $(seq 17); do vclust save -d many || exit; done")
    layers = [it["layers"] for it in bare.json("vclust image show --json many")["revisions"]]
    assert layers == [*range(2, 17), 1, 1]
    bare.sh(f"vclust cancel {job}; vclust image export many out.raw && cmp out.raw bare.raw")
    bare.sh("vclust gc; vclust image delete many")
    assert stored(bare) == []


@pytest.mark.slow
def test_an_image_without_cloud_init_boots_with_its_console(bare):
    templates(bare, "t: {image: bare, mount-points: {m: {path: /usr/share, type: virtio-fs}}}")
    started = bare.sh("vclust alloc -d t")
    if not shutil.which("/usr/libexec/virtiofsd"):  # Debian 12 has the one in C
        assert "/usr/share through virtiofs" in bare.sh("vclust ckpt ck", 2).err
    assert "has no agent" in started.err
    assert "up" in bare.sh("vclust console --log").out
    assert bare.await_echo("vclust console vm0", b"typed").endswith(b"typed")
    assert "has no agent" in bare.sh("vclust run -- true", 125).err
    bare.sh("vclust cancel")
    bare.sh("truncate -s 1M empty; vclust image import --format raw empty empty")
    assert "its disk does not boot" in bare.sh("vclust alloc empty -- true", 125).err


def test_hardware_keys_reach_qemu_and_such_a_vm_can_be_restored(bare):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    templates(
        bare,
        "scsi: {inherits: quick, disk-model: virtio-scsi, disk-cache: writethrough, cpus: 2,\n"
        "  emulator-cores: 1, bind-vcpus: true, custom-args: [-name, 'x%{vm_rank}']}\n"
        "old: {inherits: quick, machine-type: pc, cpu-model: Nehalem, nic-model: e1000,\n"
        "  disk-model: ide}\n",
    )
    bare.sh(f"taskset -c {first},{second} vclust alloc -d old,scsi")
    eventually(lambda: all("up" in bare.sh(f"vclust console -l vm{n}").out for n in "01"))
    assert processes("qemu-system", "-cpu Nehalem", "e1000,", "ide-hd", "-machine pc,")
    (qemu,) = processes("qemu-system", "-name x1", "scsi-hd", "write-cache=off", "-smp 1")
    bound = [os.sched_getaffinity(thread.id) for thread in qemu.threads()]
    assert (bound[0], bound.count({second})) == ({first}, 1)
    bare.sh("vclust ckpt ck; vclust image delete bare")
    job = bare.detach("-r ck")
    assert bare.await_echo("vclust console vm0", b"a") == b"a"
    assert bare.await_echo("vclust console vm1", b"b") == b"b"
    bare.sh(f"vclust cancel {job}")


def test_a_drive_is_attached_only_as_its_mmp_allows(bare):
    templates(
        bare,
        "".join(
            f"{name}: {{inherits: quick, persistent-drives: [{{~/disk: {{mmp: {mmp}}}}}]}}\n"
            for name, mmp in (("one", "yes"), ("ours", "cluster"), ("any", "no"))
        ),
    )
    assert "is not there" in bare.sh("vclust alloc one -- true", 2).err
    assert "`format`" in bare.sh("qemu-img create -f qcow2 disk 1M; vclust alloc one", 2).err
    bare.write("disk", bytes(1 << 20))
    assert "is attached to vm" in bare.sh("vclust alloc one:2 -- true", 125).err
    job = bare.detach("ours:2")
    assert f"of job {job}" in bare.sh("vclust alloc ours -- true", 125).err
    bare.sh("vclust alloc any:2 -- true")
    processes("vclust.launcher")[0].kill()
    eventually(lambda: not processes("qemu-system"))
    bare.sh("vclust alloc one -- vclust ckpt ck; vclust alloc -r ck -- true")
    assert not (bare.home / "disk.in-use").exists()
    assert "written to since" in bare.sh("echo >>disk; vclust alloc -r ck -- true", 2).err


def test_tiny_travels_as_one_file_to_where_it_cannot_be_built(imaged):
    offline(imaged).sh("vclust image export tiny tiny.file; head -c 9M tiny.file >short")
    assert "cut short" in imaged.sh("vclust image import short tiny", 2).err
    elsewhere = {"VCLUST_BUSYBOX": "/none", "XDG_CACHE_HOME": str(imaged.home / "empty")}
    script = (
        "vclust image import tiny.file tiny >/dev/null; vclust run --cold --new tiny -- hostname"
    )
    assert imaged.sh(script, env=elsewhere).out == "vm0\n"
