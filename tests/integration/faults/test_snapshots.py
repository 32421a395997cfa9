"""`snapshot` and `rewind`."""

import os
import tempfile

import pytest

from tests.support import current_qemu
from tests.support.conversation import CONVERSATION, say
from tests.support.guests import offline, templates, with_9p
from tests.support.user import eventually, processes

slow = pytest.mark.slow
STACK = """
services:
  db:
    <<: *base
    command: sh -c 'echo began; exec sleep 999'
    volumes: ["data:/seed"]
volumes: {data: }
"""
FROM_DISK = "sync; echo 3 >/proc/sys/vm/drop_caches"


def run(user, vm, script, status=0):
    return user.sh(f"vclust run -w {vm} -- sh -ec '{script}'", status).out.split()


def states(user):
    return [vm["state"] for vm in user.json("vclust show --json")["vms"]]


def services(user):
    return [(it["name"], it["vm"], it["state"]) for it in user.json("vclust service list --json")]


def open_files():
    return processes("vclust.node")[0].num_fds()


def test_memory_disks_connections_services_and_faults_go_back_any_number_of_times(vms):
    offline(vms).detach("--disk 64M:/data tiny:3")
    assert vms.sh(CONVERSATION + say(40)).out == "40\n"
    vms.sh("vclust service start -w vm0 --settle .1 echo -- sh -c 'mkfifo /in; exec cat <>/in'")
    run(vms, "vm2", "echo first >/data/file; sync")
    vms.sh("vclust net partition vm0 vm2 && vclust snapshot take start")
    files, noise = None, set()
    for _ in range(2):
        assert vms.sh(say(2)).out == "42\n"
        run(vms, "vm2", "echo second >/data/file; sync")
        vms.sh("vclust service stop echo && vclust net heal && vclust vm kill vm2")
        vms.sh("vclust vm pause vm1 && vclust rewind start")
        assert (states(vms), services(vms)) == (["running"] * 3, [("echo", "vm0", "running")])
        assert run(vms, "vm2", f"{FROM_DISK}; cat /data/file; ! ping -c1 -W1 vm0 >&-") == ["first"]
        noise |= {*run(vms, "vm0", "head -c9 /dev/urandom | base64; echo heard >/in")}
        eventually(lambda: vms.sh("vclust service logs echo").out.endswith("start]\nheard\n"))
        files = files or open_files()
    assert len(noise) == 2
    eventually(lambda: open_files() <= files)

    vms.sh("vclust vm kill vm2 && vclust vm pause vm1 && vclust snapshot take broken")
    vms.sh("vclust rewind start && vclust rewind broken")
    assert states(vms) == ["running", "paused", "killed"]
    vms.sh("vclust vm resume vm1 && vclust vm start vm2")
    assert vms.sh(say(5)).out.split() + run(vms, "vm2", "cat /data/file") == ["45", "first"]

    listed = vms.json("vclust snapshot list --json")
    assert [it["name"] for it in listed] == ["start", "broken"]
    assert listed[0]["bytes"] > listed[1]["bytes"] > 32 << 20
    for wrong, cause in {
        "snapshot take start": "there is a snapshot start already",
        "snapshot take ../x": "is not a snapshot's name",
        "rewind strat": "Did you mean 'start'?",
    }.items():
        assert cause in vms.sh(f"vclust {wrong}", 2).err
    vms.sh("vclust task submit -- sleep 999")
    assert "unfinished tasks" in vms.sh("vclust rewind start", 2).err
    vms.sh("vclust snapshot delete broken")
    assert "broken" not in vms.sh("vclust snapshot list").out
    eventually(lambda: open_files() <= files + 2)  # those of the task
    vms.sh("vclust cancel")


@pytest.mark.slow
def test_a_volume_and_its_service_go_back_and_a_mount_does_not(owner):
    owner.compose(STACK)
    owner.write("shared/file", "")
    job = with_9p(owner).detach("-f shop --mount shared:/src")
    run(owner, "db", "echo 1 | tee /seed/rows /root-file /src/file")
    assert "the files in /src are the host's" in owner.sh("vclust snapshot take one").err
    run(owner, "db", "echo 2 | tee /seed/rows /root-file /src/file; sync")
    owner.sh("vclust run -- /.vclust/bin/poweroff", None)
    eventually(lambda: states(owner) == ["off"])
    assert "/src are the host's, and have not gone back" in owner.sh("vclust rewind one").err
    assert run(owner, "db", f"{FROM_DISK}; cat /seed/rows /root-file /src/file") == ["1", "1", "2"]
    assert services(owner) == [("db", "vm0", "running")]
    assert owner.sh("vclust service logs db").out.count("began") == 1
    owner.sh(f"vclust cancel {job}")
    later = "vclust alloc -f shop -- vclust run -- cat /seed/rows"
    assert owner.sh(later).out == "1\n"


@slow
def test_save_and_ckpt_work_on_either_side_of_a_rewind(owner):
    offline(owner).detach("--image box")
    run(owner, "vm0", "echo 1 >/file")
    owner.sh("vclust snapshot take one && vclust save -d first")
    run(owner, "vm0", "echo 2 >/file")
    owner.sh("vclust save -d second && vclust snapshot take two && vclust rewind one")
    owner.sh("vclust save -d again && vclust rewind two && vclust ckpt ck")
    read = f"-- sh -c '{FROM_DISK}; cat /file'"
    found = [owner.sh(f"vclust run --image {it} {read}").out for it in ("first", "second", "again")]
    assert found == ["1\n", "2\n", "1\n"]
    again = "vclust snapshot take x && vclust run -- rm /file && vclust rewind x"
    owner.write("again", f"{again} && vclust run {read}")
    assert owner.sh("vclust alloc -r ck -- sh again").out == "2\n"


@slow
def test_a_rewind_that_fails_leaves_the_vms_off_until_another_works(vms):
    qemu = "qemu-system-x86_64"
    script = f'#!/bin/sh\n[ ! -e {vms.home}/broken ] || exit 3\nexec {qemu} "$@"'
    vms.env["VCLUST_QEMU"] = str(vms.write("qemu", script, 0o755))
    offline(vms).detach("--disk 64M:/data tiny:2")
    vms.sh("vclust run -- touch /mark && vclust snapshot take one && touch broken")
    assert "QEMU exited with status 3" in vms.sh("vclust rewind one", 125).err
    eventually(lambda: states(vms) == ["killed", "killed"])
    vms.sh("rm broken && vclust rewind one && vclust run -- test -e /mark")
    vms.sh("vclust cancel")


@slow
def test_a_client_that_is_killed_at_any_moment_leaves_the_cluster_running(vms):
    offline(vms).detach("tiny:2")
    vms.sh(f"{CONVERSATION}{say(40)}; vclust snapshot take start")
    for number in range(12):
        for command in (f"snapshot take cut{number}", "rewind start"):
            vms.sh(f"timeout -s KILL {0.1 + number / 25} vclust {command}", None)
            vms.sh("vclust snapshot take last && vclust snapshot delete last")
            assert vms.sh(say(0)).out == "40\n"
    assert len(processes("qemu-system")) == 2
    vms.sh("vclust cancel")


@slow
def test_a_virtiofs_mount_may_be_in_use(vms):
    vms.write("shared/file", "host\n")
    vms.env |= current_qemu.environment()
    offline(vms).detach("--mount shared:/src tiny")
    vms.sh("vclust service start --cwd /src busy -- sleep 999 && vclust snapshot take one")
    run(vms, "vm0", "touch /mark")
    vms.sh("vclust rewind one && vclust vm kill vm0 && vclust vm start vm0 && vclust rewind one")
    assert run(vms, "vm0", "[ ! -e /mark ]; cat /proc/$(pidof sleep)/cwd/file") == ["host"]
    vms.sh("vclust cancel")


@slow
@pytest.mark.parametrize("kind", ["in memory", "QEMU 10"])
def test_other_hosts_rewind_alike(vms, kind):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.chown(memory, vms.account.uid, vms.account.gid)
        env = {"VCLUST_LOCAL_DIR": memory} if kind == "in memory" else current_qemu.environment()
        again = f"vclust rewind one && {say(2)}"
        vms.write("job", f"{CONVERSATION}{say(40)}; vclust snapshot take one; {again}; {again}")
        said = offline(vms).sh("vclust alloc tiny:2 -- sh -e job", env=env, timeout=280).out
        vms.stop_etcd()
    assert said.split() == ["40", "42", "42"]


def test_what_cannot_go_back_is_refused_by_name(bare):
    bare.write("drive.raw", bytes(1 << 20))
    templates(bare, "kept: {inherits: quick, persistent-drives: [~/drive.raw]}")
    for definition, cause in {"kept": "drive.raw, which a rewind", "host": "a host rank"}.items():
        assert cause in bare.sh(f"vclust alloc {definition} -- vclust snapshot take a", 2).err
