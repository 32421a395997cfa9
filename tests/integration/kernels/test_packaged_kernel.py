"""Kernel work on the distribution's kernel, whose symbols only /proc/kallsyms has."""

import os
import re
import signal
import stat

import pytest

from tests.support import kernels
from tests.support.guests import offline, templates
from tests.support.terminal import Terminal
from tests.support.user import eventually, find, wrap_qemu

from .debuggers import gdb, gdb_lines, stop_at


def addresses(user, *names):
    pattern = " ".join(f"-e ' {name}$'" for name in names)
    rows = map(str.split, user.lines(f"vclust run -w vm0 -- grep {pattern} /proc/kallsyms"))
    found = {name: f"0x{address}" for address, _, name in rows}
    return [found[name] for name in names]


def status(user, vm="vm0"):
    return user.sh(f"vclust vm monitor {vm} info status").out


def test_a_build_tree_is_booted_debugged_and_dumped(first_use, vms):
    user = offline(vms)
    wrap_qemu(user)
    tree = kernels.lay_out_tree(user, first_use, "my linux")
    options = "--gdb --append 'a=1 b=\"x y\"' --append c,d --on-panic pause"
    lines = gdb_lines(user.sh(f"vclust alloc -d tiny:2 --kernel 'my linux' {options}").err)
    assert (user.home / "starts").read_text().count("-incoming") == 2
    asked = user.sh("vclust run -w vm1 -- sh -c 'cat /proc/cmdline; modprobe -D 9p'").out
    assert ' nokaslr a=1 b="x y" c,d\n' in asked and re.findall(r"panic=\S+", asked) == ["panic=0"]
    assert asked.split()[-1].endswith("/kernel/drivers/9p.ko")
    assert sorted(lines) == ["vm0", "vm1"] and f"gdb '{tree}/vmlinux' " in lines["vm1"]
    assert {stat.S_IMODE(it.stat().st_mode) for it in find(user.local, "vm?.*")} == {0o600}

    sync, banner = addresses(user, "ksys_sync", "linux_banner")
    trigger = "sh -c 'sync; hostname'"
    said, output = stop_at(user, lines["vm1"], f"*{sync}", "vm1", trigger)
    assert f"Breakpoint 1, {sync}" in said and output == "vm1\n"

    assert "unknown command: 'nothing'" in user.sh("vclust vm monitor vm0 nothing", 2).err
    assert "Device 'x' not found" in user.sh("vclust vm monitor vm0 device_del x", 125).err
    assert "FlatView" in user.sh("vclust vm monitor vm0 info mtree -f").out

    user.sh("umask 0; vclust vm dump vm0 core")
    core = (user.home / "core").stat()
    assert stat.S_IMODE(core.st_mode) == 0o600 and 512 * core.st_blocks < 256 << 20 < core.st_size
    assert "Linux version" in user.sh(gdb("gdb -c core", f"x/s {banner}")).out
    assert "VMCOREINFO" in user.sh("readelf -n core").out
    assert status(user) == "VM status: running\n"
    assert "exists already" in user.sh("vclust vm dump vm1 core", 2).err
    assert (user.home / "core").stat().st_mtime_ns == core.st_mtime_ns
    user.sh("vclust vm monitor vm1 stop && vclust vm dump vm1 paused")
    assert status(user, "vm1") == "VM status: paused\n"
    user.sh("vclust vm monitor vm1 cont && vclust run -- true && vclust cancel")
    assert not list(user.home.glob(".vclust-*"))


@pytest.mark.slow
def test_gdb_reaches_every_vm_of_many_in_a_long_path_and_after_a_restore(vms):
    user = offline(vms)
    user.env["VCLUST_LOCAL_DIR"] = str(user.mkdir(user.local / ("long: it's " * 12)))
    notices = user.sh("vclust alloc -d tiny:6 --gdb --append kept").err
    assert sorted(gdb_lines(notices)) == ["vm0", "vm1", "vm2", "vm3"]
    (directory,) = re.findall("each VM's line for gdb is in (.*)", notices)
    line = gdb_lines(user.sh(f"cat {directory}/*").out)["vm5"]
    assert "-vm5" in user.sh(gdb(line, "monitor info name") + " 2>&1").out
    user.sh("vclust ckpt ck")
    for option in ("--gdb", "--append x", "--on-panic fail"):
        assert "cannot apply" in user.sh(f"vclust alloc -r ck {option}", 2).err
    line = gdb_lines(user.sh("vclust alloc -d -r ck").err)["vm1"]
    assert "-vm1" in user.sh(gdb(line, "monitor info name") + " 2>&1").out
    assert user.sh("vclust run -w vm1 -- cat /proc/cmdline").out.endswith(" nokaslr kept\n")
    user.sh("vclust cancel")
    user.stop_etcd()


@pytest.mark.slow
def test_a_dump_finds_the_kernel_while_a_process_runs_under_pti(vms):
    user = offline(vms)
    user.detach("tiny --append 'mitigations=auto pti=on'")
    (banner,) = addresses(user, "linux_banner")
    user.sh("vclust service start spin -- sh -c 'while :; do :; done'")
    look = "vclust vm monitor vm0 cont; vclust vm monitor vm0 stop; "
    eventually(lambda: "CPL=3" in user.sh(look + "vclust vm monitor vm0 info registers").out)
    assert (
        int(re.search("CR3=(\\w+)", user.sh("vclust vm monitor vm0 info registers").out)[1], 16)
        & 4096
    )
    user.sh("vclust vm dump vm0 core; vclust vm monitor vm0 cont")
    assert "Linux version" in user.sh(gdb("gdb -c core", f"x/s {banner}")).out
    user.sh("vclust cancel")


@pytest.mark.slow
def test_a_vm_outlives_a_dump_or_a_monitor_command_that_fails(vms):
    user = offline(vms)
    user.detach("tiny,host")
    assert "host rank" in user.sh("vclust vm dump vm1 core", 2).err
    assert "cannot write" in user.sh("vclust vm dump vm0 nowhere/core", 2).err
    assert "too long" in user.sh("vclust vm monitor vm0 xp /3000000x 0", 125).err
    assert status(user) == "VM status: running\n"
    user.sh("vclust reset vm0 && vclust run -- true && vclust cancel")
    assert not find(user.home, "*core*") and not find(user.home, ".vclust-dump-*")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_dump_that_is_interrupted_leaves_no_file_and_the_vm_runs_on(bare, number):
    templates(bare, "large: {inherits: quick, memory: 8G}")
    bare.detach("large")
    with Terminal(bare, "exec vclust vm dump vm0 core") as terminal:
        terminal.expect("dumping: ")
        os.kill(terminal.process.pid, number)
        assert terminal.process.wait() != 0
    eventually(lambda: status(bare) == "VM status: running\n")
    assert "failed" in bare.sh("vclust vm monitor vm0 info dump").out
    eventually(lambda: not find(bare.home, ".vclust-dump-*"))
    assert not (bare.home / "core").exists()
    bare.sh("vclust cancel")


def test_a_disk_with_its_own_boot_loader_takes_all_but_kernel_arguments(bare):
    assert "boot loader" in bare.sh("vclust alloc quick --append x", 2).err
    said = bare.python(
        "import logging, sys, vclust\n"
        "logging.basicConfig(stream=sys.stdout)\n"
        "with vclust.allocate('quick', gdb=True, on_panic='pause') as cluster:\n"
        "    cluster[0].dump('core')\n"
        "    print(cluster[0].monitor('info status'), cluster.top(0.1)[0].state)"
    )
    assert "only physical addresses" in said
    assert said.endswith("VM status: running\n running\n")


@pytest.mark.slow
def test_a_panic_in_the_first_boot_is_held_for_a_dump(vms):
    started = offline(vms).sh("vclust alloc -d tiny --on-panic pause --append rdinit=/nothing")
    assert "vm0 crashed, as its kernel panicked" in started.err
    assert [vm["state"] for vm in vms.job(started.out)["vms"]] == ["panicked"]
    vms.sh("vclust vm dump vm0 core && vclust cancel")
    assert b"Kernel panic - not syncing" in (vms.home / "core").read_bytes()


@pytest.mark.slow
def test_a_boot_that_is_held_does_not_time_out_and_gdb_finds_each_new_qemu(vms):
    offline(vms).sh("vclust run --new tiny --gdb -- true")
    lines = gdb_lines(vms.sh("vclust alloc -d tiny --gdb --boot-timeout 30").err)
    vms.sh("vclust reset vm0 && vclust vm monitor vm0 stop && sleep 32 && vclust vm resume vm0")
    (sync,) = addresses(vms, "ksys_sync")
    vms.sh("vclust snapshot take one && vclust vm kill vm0 && vclust rewind one")
    assert f"Breakpoint 1, {sync}" in stop_at(vms, lines["vm0"], f"*{sync}", "vm0", "sync")[0]
    vms.sh("vclust cancel")
