"""Real guests: their identity, network, mounts, kernels and image."""

import json
import re

import pytest

from tests.support.user import eventually, processes, wrap_qemu
from vclust.vm.qemu.binary import kvm_obstacle


def test_first_use_makes_the_image_and_says_so_once(first_use):
    assert first_use.first_run.out == "Linux\n"
    assert "making the tiny image" in first_use.first_run.err
    assert ("emulated" in first_use.first_run.err) == bool(kvm_obstacle())
    assert first_use.sh("vclust run --new tiny -- true").err == ""
    first_use.stop_etcd()


@pytest.mark.parametrize("start", ["", pytest.param("--cold", marks=pytest.mark.slow)])
def test_vms_reach_each_other_by_name(vms, start):
    ping = "for peer in vm0 vm1 vm2; do ping -c1 -s1472 $peer >/dev/null || exit; done; hostname"
    found = vms.lines(f"vclust alloc {start} tiny:3 -- vclust run -- sh -c '{ping}'")
    assert found == ["vm0: vm0", "vm1: vm1", "vm2: vm2"]


def test_a_first_packet_waits_for_a_peer_that_is_slow_to_answer(vms):
    job = vms.detach("tiny:2")
    (peer := processes("qemu", "-vm1 ")[0]).suspend()
    ping = vms.start("exec vclust run -w vm0 -- ping -c1 -W30 vm1")
    vms.sh("vclust run -w vm0 -- sh -c 'until ip neigh | grep -q .; do :; done; sleep 4'")
    peer.resume()
    assert ping.wait(60) == 0
    vms.sh(f"vclust cancel {job}")


def test_tcp_between_vms_carries_bulk_data_intact(vms):
    script = """
        if [ $VCLUST_RANK = 0 ]; then nc -l -p 99 -e sh -c "cat >got"; md5sum <got
        else head -c 8000000 /dev/urandom >sent; md5sum <sent
            until nc vm0 99 <sent; do sleep 0.1; done 2>/dev/null
        fi"""
    first, second = vms.lines(f"vclust run --new tiny:2 --timeout 100 -- sh -c '{script}'")
    assert first.split()[1] == second.split()[1]


def test_two_clusters_cannot_see_each_other_or_the_outside(vms):
    large, small = vms.detach("tiny:2"), vms.detach("tiny")
    vms.sh(f"vclust run -j {large} -w vm0 -- ping -c1 10.200.0.2")
    vms.sh(f"vclust run -j {small} -- ping -c1 -W2 10.200.0.2", 1)
    assert vms.lines(f"vclust run -j {small} -- cat /sys/class/net/eth0/statistics/rx_packets") == [
        "0"
    ]
    assert vms.sh(f"vclust run -j {small} -- ip route").out.split()[:1] == ["10.200.0.0/16"]
    vms.sh(f"vclust cancel {large} {small}")


def test_commands_run_as_root_or_the_chosen_user(vms):
    job = vms.detach("tiny,host")
    assert vms.lines("vclust run -- id -u") == ["vm0: 0", f"vm1: {vms.account.uid}"]
    who = "-w vm0 -- sh -c 'id -u >/dev/stdout; pwd'"
    assert vms.sh(f"vclust run --user nobody {who}").out == "65534\n/\n"
    assert vms.sh(f"vclust run --user 4321 {who}").out == "4321\n/\n"
    name, uid, _ = vms.account
    assert vms.sh(f"vclust run --user {name} {who}").out == f"{uid}\n/home/{name}\n"
    vms.sh(f"vclust cancel {job}")


def test_a_command_starts_alike_with_and_without_a_fork_of_the_agent(vms):
    """The agent forks once the guest has mounted anything."""
    vms.write(
        "look",
        """grep -E '^(SigBlk|Uid|Gid|Groups|Umask)' /proc/self/status; ls /proc/self/fd
        sed -n 's/^SigIgn:.*\\(.......\\)$/\\1/p' /proc/self/status # less libc's own two
        env | grep -v 'JOB_ID\\|TASK_ID\\|VCLUST_COMMAND' | sort
        cat /proc/self/oom_score_adj /proc/1/cgroup; cut -d- -f1 /proc/self/cgroup
        [ "$(cut -d' ' -f6 /proc/$$/stat)" = $$ ] && echo leads its session""",
    )
    job = vms.detach("tiny")
    vms.sh("vclust cp look vm0:/look")
    task = "vclust task submit --wait --cwd /tmp -o out -- sh /look >/dev/null && cat out; rm out"
    looks = f"vclust run -- sh /look; {task}; vclust run -- nothing 2>&1; echo $?"
    before = vms.sh(looks).out
    vms.sh("vclust run -- mount -t tmpfs none /mnt")
    assert vms.sh(looks).out == before
    assert "0::/\n0::/vclust/vclust\nleads its session" in before
    assert before.endswith("nothing: command not found\n127\n")
    vms.sh(f"vclust cancel {job}")


def test_a_task_in_a_frozen_cgroup_does_not_freeze_the_agent(vms):
    job = vms.detach("tiny")
    vms.sh("vclust task submit --wait -- true")
    freeze = "vclust run -- sh -c 'echo {} >/sys/fs/cgroup/vclust/cgroup.freeze'".format
    vms.sh(f"{freeze(1)} && vclust task submit -- true")
    eventually(lambda: vms.sh("vclust run -- ls /sys/fs/cgroup/vclust").out.count("vclust-"))
    vms.sh(f"{freeze(0)} && vclust task wait && vclust cancel {job}")


@pytest.mark.slow
def test_a_guest_that_reboots_or_panics_keeps_its_vm(vms):
    vms.write("d/file", "shared\n")
    job = vms.detach("tiny --mount d:/d")
    for crash in ("reboot", "echo c >/proc/sysrq-trigger"):
        vms.sh(f"vclust run -- sh -c 'touch /before; {crash}'", 0 if crash == "reboot" else 125)
        assert vms.lines("vclust run -- sh -c 'ls /before; hostname; cat /d/file'") == [
            "shared",
            "vm0",
        ]
    assert "sysrq triggered crash" in vms.sh("vclust logs -w vm0").out
    vms.sh(f"vclust cancel {job}")


def test_a_guest_out_of_memory_keeps_its_agent(vms):
    script = "vclust run -- tail /dev/zero; vclust run -- echo alive"
    result = vms.sh(f"vclust alloc tiny -- sh -c '{script}; vclust run -- kill -9 0'", 137)
    assert (result.out, result.err) == (
        "alive\n",
        "vclust: vm0: was killed, as the VM ran out of memory\n",
    )


def test_a_guests_console_cannot_drive_the_terminal(vms):
    vms.sh("vclust run --new tiny -- sh -c 'printf \"\\033]0;title\\007\\n\" >/dev/console'")
    assert "vm0: \\x1b]0;title\\x07\n" in vms.sh("vclust logs 1").out


def test_modprobe_and_the_kernel_find_modules(vms):
    script = "modprobe sch_netem && ip link add name one type dummy && lsmod"
    assert {"sch_netem", "dummy"} <= {
        *vms.sh(f"vclust run --new tiny -- sh -c '{script}'").out.split()
    }


def cached_kernel(user):
    records = (user.root.parents[1] / "first/cache/vclust/kernels").glob("*/entry.json")
    record = min(records, key=lambda path: path.stat().st_mtime)  # that of the first use
    return record.parent, json.loads(record.read_text())["release"]


@pytest.mark.slow
def test_kernel_boots_the_users_own_with_the_modules_beside_it(first_use, user):
    directory, release = cached_kernel(user)
    kernel = (directory / "kernel").read_bytes()
    user.write("k,1/boot/vmlinux", kernel.replace(b"%s version %s", b"%s VERSION %s"))
    user.write(f"k,1/lib/modules/{release}/kernel/README", "")
    user.sh("vclust run --new tiny --kernel k,1/boot/vmlinux -- true", 125)
    for module in directory.glob("*.ko"):
        user.write(f"k,1/lib/modules/{release}/kernel/{module.name}", module.read_bytes())
    output = user.sh("vclust run --new tiny --kernel k,1/boot/vmlinux -- cat /proc/version").out
    assert output.startswith(f"Linux VERSION {release}")


@pytest.mark.parametrize("start", ["", pytest.param("--cold", marks=pytest.mark.slow)])
def test_a_kernel_without_its_modules_says_what_it_lacks(first_use, user, start):
    directory, release = cached_kernel(user)
    user.write("boot/vmlinux", (directory / "kernel").read_bytes())
    user.write(f"lib/modules/{release}/none", "")
    error = user.sh(f"vclust alloc tiny:2 {start} --kernel boot/vmlinux -- true", 125).err
    if (directory / "virtio_console.ko").exists():
        assert "failed to start: it powered off. Its console ends with" in error
        assert "needs virtio_pci" in error
        assert not list(user.local.glob("warm/*/memory"))
    else:  # Debian 13's kernel has that built in, and so gets further
        assert "the kernel needs its driver, by default virtio_net" in error


@pytest.mark.slow
def test_a_guest_that_hangs_is_given_up_at_the_boot_timeout(imaged):
    wrap_qemu(imaged, '"$@" ${4:+-append "console=ttyS0 rdinit=/bin/cat"}')
    result = imaged.sh("vclust alloc --detach tiny --boot-timeout 15", 125)
    assert "did not answer within 15 s (see --boot-timeout). Its console ends with" in result.err
    assert result.out == ""


@pytest.mark.slow
def test_a_guest_that_hangs_in_silence_is_reported_with_its_cpu_time(imaged):
    wrap_qemu(imaged, '"$@" ${4:+-append "console=none rdinit=/bin/cat"}')
    error = imaged.sh("vclust alloc --detach tiny --boot-timeout 8", 125).err
    found = re.search(r"Its console is empty. QEMU has had (\S+) s of CPU time.", error)
    assert found and 0 < float(found[1]) < 16, error


@pytest.mark.slow
def test_a_guest_that_panics_as_it_boots_is_given_up_at_once(imaged):
    # With no root file system and no panic=, the kernel says why and then stays as it is.
    wrap_qemu(imaged, '"$@" ${4:+-initrd /etc/passwd -append "console=ttyS0 quiet"}')
    error = imaged.sh("vclust alloc --detach tiny --boot-timeout 200", 125).err
    assert "its kernel panicked: VFS: Unable to mount root" in error


def test_a_templates_kernel_arguments_are_added_to_vclusts(imaged):
    imaged.write(
        ".config/vclust/templates.yaml", "t: {image: tiny, custom-args: [-append, nokaslr]}"
    )
    words = imaged.sh("vclust run --new t -- cat /proc/cmdline").out.split()
    assert {"console=ttyS0", "panic=-1", "nokaslr"} <= set(words)


@pytest.mark.slow
def test_a_kernel_that_cannot_reseed_a_clone_boots_cold(first_use, imaged):
    """No such kernel is at hand, so this one is given an old name."""
    directory, release = cached_kernel(imaged)
    name, old = (
        b"(none)".ljust(65, b"\0") + it.encode().ljust(65, b"\0") for it in (release, "5.10")
    )
    imaged.write("vmlinux", (directory / "kernel").read_bytes().replace(name, old))
    wrap_qemu(imaged)
    first, second = (imaged.sh("vclust run --new tiny --kernel vmlinux -- uname -r") for _ in "12")
    assert first.out == second.out == "5.10\n"
    assert "tiny boots cold" in first.err
    starts = (imaged.home / "starts").read_text()
    assert (starts.count("share=on"), starts.count("-incoming")) == (1, 0)


@pytest.mark.slow
def test_a_qemu_without_q35_9p_or_seccomp_still_runs_vms(imaged):
    lacks = 'case $* in *help) $qemu "$@" | grep -v -e ^q35 -e 9p; exit;; *-sandbox*) exit 1; esac'
    wrap_qemu(imaged, before=lacks)
    assert "i440FX" in imaged.sh("vclust run --new tiny -- cat /sys/class/dmi/id/product_name").out
    assert "virtiofs" in imaged.sh("vclust run --new tiny --mount .:/x -- cat /proc/mounts").out


@pytest.mark.slow
def test_a_kernel_without_9p_mounts_through_virtiofs(first_use, user):
    directory, release = cached_kernel(user)
    user.write("boot/vmlinux", (directory / "kernel").read_bytes())
    for module in directory.glob("[!9]*.ko"):
        user.write(f"lib/modules/{release}/{module.name}", module.read_bytes())
    user.write("d/file", "text")
    run = "vclust run --new tiny --kernel boot/vmlinux --mount d:/d -- cat /d/file"
    found = user.sh(run, timeout=250)
    assert found.out == "text"


def copy_kernel_cache(first_use, user):
    source = first_use.root / "cache/vclust/kernels"
    user.sh(f"mkdir -p $XDG_CACHE_HOME/vclust && cp -a {source} $XDG_CACHE_HOME/vclust")
    return user.root / "cache/vclust/images"


@pytest.mark.slow
def test_concurrent_first_uses_build_the_image_and_the_warm_image_once(first_use, user):
    images = copy_kernel_cache(first_use, user)
    wrap_qemu(user)
    script = "for i in 1 2 3; do vclust run --new tiny -- hostname & done; wait"
    result = user.sh(script)
    assert result.out == "vm0\n" * 3
    assert result.err.count("making the tiny image") == 1
    assert len([it for it in images.iterdir() if it.name != ".in-use"]) == 1
    starts = (user.home / "starts").read_text()
    assert (starts.count("share=on"), starts.count("-incoming")) == (1, 3)


@pytest.mark.slow
def test_a_killed_build_or_a_truncated_image_is_made_again(first_use, user):
    images = copy_kernel_cache(first_use, user)
    user.write("bin/ldd", "#!/bin/sh\nkill -KILL $PPID\n", 0o755)
    user.sh("PATH=~/bin:$PATH vclust run --new tiny -- true; exit", 137)
    assert [path.name[:6] for path in images.iterdir()] == [".build"]
    user.sh("vclust run --new tiny -- true")
    (initramfs,) = images.glob("*/initramfs")
    initramfs.write_bytes(b"07070")
    assert "making the tiny image" in user.sh("vclust run --new tiny -- true").err
    assert len([it for it in images.iterdir() if it.name != ".in-use"]) == 1


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_sixty_four_vms_come_up(vms):
    script = "ping -c1 -W300 vm$(((VCLUST_RANK + 1) % 64)) >/dev/null && hostname"
    found = vms.lines(
        f"vclust run --new tiny:64 --mem-per-cpu 128M -- sh -c '{script}'", timeout=850
    )
    assert found == sorted(f"vm{rank}: vm{rank}" for rank in range(64))
