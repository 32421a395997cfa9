"""`cp` treats odd files as `cp -R` does, and a failed one damages nothing."""

import os
import signal
import stat

import pytest

from tests.support.user import eventually


@pytest.fixture(params=["tiny", "host"])
def rank(request, vms):
    """Each starts in the directory `far`. A host rank has GNU's tools, and tiny busybox's."""
    far = vms.mkdir(vms.home / "far")
    mount = "--mount far:/root" if request.param == "tiny" else ""
    vms.far = "vm0:" if mount else f"vm0:{far}/"
    vms.configure("nat: false\ngrace-period: 30\n")  # in which an interrupted copy tidies up
    job = vms.detach(f"{mount} {request.param}")
    yield vms
    vms.sh(f"vclust cancel {job}")


def test_links_devices_and_directories_fare_as_with_cp(rank):
    far = rank.far
    rank.sh(
        "mkdir src far/out empty; echo new >src/file; cd src; ln -s file link; ln -s no dangling"
    )
    rank.sh("cd far; echo old >real; ln -s ../real out/file; ln -s .. out/link; echo kept >plain")
    rank.sh(f"vclust cp src/* {far}out")
    links = {path.name: os.readlink(path) for path in rank.home.glob("far/out/*")}
    assert links == {"file": "../real", "link": "file", "dangling": "no"}
    assert (rank.home / "far/real").read_text() == "new\n"
    assert "cannot overwrite" in rank.sh(f"vclust cp empty {far}plain", 125).err
    assert "is not a directory" in rank.sh(f"mkdir far/void; vclust cp {far}void src/file", 125).err
    rank.sh("vclust cp src/file vm0:/dev/null && vclust run -- test -c /dev/null")
    piped = rank.sh(f"mkfifo pipe; cat pipe & vclust cp {far}plain pipe; wait").out
    assert (piped, stat.S_ISFIFO((rank.home / "pipe").stat().st_mode)) == ("kept\n", True)
    assert rank.sh(f"vclust cp {far}plain /dev/stdout >out; cat out").out == "kept\n"


def test_a_tree_is_merged_into_one_that_is_there(rank):
    for side, names in (("near", ["a", ".b", "d/c", "d/e/f"]), ("far", ["a", "d/c", "d/own"])):
        for name in names:
            rank.write(f"{side}/tree/{name}", side)
    rank.sh(f"vclust cp near/tree {rank.far}")
    files = (path for path in (rank.home / "far").rglob("*") if path.is_file())
    assert {path.name: path.read_text() for path in files} == {
        **dict.fromkeys(["a", ".b", "c", "f"], "near"),
        "own": "far",
    }


def test_an_interrupted_copy_onto_its_own_source_leaves_that_whole(rank):
    with (only := rank.write("far/only", "")).open("wb") as file:
        file.truncate(4 << 30)
    before = only.stat()
    for words in (f"far/only {rank.far}", f"{rank.far}only far"):
        client = rank.start(f"exec vclust cp {words}")
        eventually(lambda: only.stat().st_ino != before.st_ino or len(os.listdir(only.parent)) > 1)
        client.send_signal(signal.SIGINT)
        client.communicate(timeout=60)
        eventually(lambda: os.listdir(only.parent) == ["only"])
        assert (only.stat().st_size, only.stat().st_ino) == (before.st_size, before.st_ino)


def test_a_signal_just_as_a_copy_makes_or_removes_its_directory_leaves_nothing(user):
    """The tools that a host rank finds first signal the copy's shell at those moments."""
    made = '#!/bin/sh\n/usr/bin/${0##*/} "$@"\nset -- far/.vclust-*\n[ ! -d "$1" ] || kill 0\n'
    user.write("making/mktemp", made, 0o755)
    user.write("making/mkdir", made, 0o755)
    user.write("removing/rm", '#!/bin/sh\nkill 0\nexec /usr/bin/rm "$@"\n', 0o755)
    script = """mkdir far; touch file
        PATH=$HOME/making:$PATH vclust cp file vm0:far; echo $? $(ls -A far)
        PATH=$HOME/removing:$PATH vclust cp file vm0:far; echo $? $(ls -A far)"""
    assert user.sh("vclust alloc host -- sh", feed=script.encode()).out == "125\n0 file\n"


def test_a_copy_that_the_vm_cannot_finish_replaces_no_file(user):
    user.write("far/a", "new")
    user.write("far/unreadable", "", 0)
    kept = user.write("near/far/a", "old")
    user.sh("vclust alloc host -- vclust cp vm0:far near", 125)
    assert (os.listdir(kept.parent), kept.read_text()) == (["a"], "old")


def test_a_file_of_the_kernels_comes_out_with_its_content(rank):
    sources = "vm0:/proc/sys/kernel/ostype vm0:/sys/class/net/lo/type"
    found = rank.sh(f"prefix=/usr/local vclust cp {sources} .; cat *type")
    assert found.out == "Linux\n772\n"


def test_read_only_directories_and_ranks_that_share_the_target_are_no_obstacle(user):
    user.sh("mkdir -p d/ro d/sub far/closed/d; touch d/ro/f d/sub/f; chmod 555 d/ro far/closed")
    script = """set -e
        vclust cp d vm0:far/closed
        chmod 755 d/ro
        for n in 1 2 3 4 5; do mkdir far/$n; vclust cp d "vm[0-3]:far/$n"; done"""
    user.sh("vclust alloc host:4 -- sh", feed=script.encode())
    assert user.sh("stat -c %a far/closed/d/ro; chmod -R u+w far").out == "555\n"
    for place in (user.home / "far").iterdir():
        found = sorted(str(path.relative_to(place)) for path in place.rglob("*"))
        assert found == ["d", "d/ro", "d/ro/f", "d/sub", "d/sub/f"]


def test_the_matches_of_a_pattern_are_copied_either_way(rank):
    for name in ("a.csv", "b c.csv", "-d.csv", ".e.csv", "f.txt", "g[1]"):
        rank.write(f"near/{name}", name)
    rank.sh(f"mkdir far/out back; vclust cp 'near/*' near/.e.csv {rank.far}out")
    rank.sh(f"vclust cp '{rank.far}o?t/*.csv' '{rank.far}out/g[1]' back")
    found = {path.name: path.read_text() for path in (rank.home / "back").iterdir()}
    assert found == {name: name for name in ("a.csv", "b c.csv", "-d.csv", "g[1]")}
    assert "vm0: nothing matches" in rank.sh(f"vclust cp '{rank.far}out/*.no' back", 125).err
    assert "is not a directory" in rank.sh(f"vclust cp '{rank.far}out/*.csv' one", 2).err


def test_each_of_several_vms_gets_a_directory_and_none_overwrites_anothers_file(vms):
    job = vms.env["VCLUST_JOB_ID"] = vms.detach("--mount . tiny:2")
    fill = "mkdir /out; hostname | tee /out/name.csv >/out/$(hostname).txt; ln -s ../trap /vm1"
    vms.sh(f"vclust run -- sh -c '{fill}; test -d {vms.home}/.config'")
    vms.sh("vclust cp 'vm[0-1]:/out' results/; vclust cp 'vm*:/out/*.csv' tables")
    vms.python("import vclust; vclust.connect().copy_from('/out/*.txt', 'python', [0, 1])")
    assert vms.lines("grep -r . results tables python") == sorted(
        f"{top}/{vm}/{path}:{vm}"
        for vm in ("vm0", "vm1")
        for top, path in (
            *(("results", f"out/{name}") for name in ("name.csv", f"{vm}.txt")),
            ("tables", "name.csv"),
            ("python", f"{vm}.txt"),
        )
    )
    for sources in ("vm0:/out vm1:/out", "'vm0:/out/*' 'vm1:/out/*'"):
        error = vms.sh(f"rm -rf both; mkdir both; vclust cp {sources} both", 125).err
        assert "from 'vm0:/out/name.csv', with 'vm1:/out/name.csv'" in error
        assert vms.sh("find both -name name.csv | xargs cat").out == "vm0\n"
    # One VM's link has the name of another's directory.
    vms.sh("mkdir trap linked; vclust cp 'vm0:/vm?' linked")
    assert "cannot write" in vms.sh("vclust cp 'vm[0-1]:/out' linked", 125).err
    assert (os.listdir(vms.home / "trap"), os.listdir(vms.home / "linked/vm0")) == ([], ["out"])
    vms.sh(f"vclust cancel {job}")
