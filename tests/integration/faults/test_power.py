"""`vm kill`, `shutdown`, `start`, `pause`, `resume` and `clock`."""

import re
import time

import pytest

from tests.support.guests import offline
from tests.support.user import eventually, find, processes

slow = pytest.mark.slow
PANIC = "sh -c 'echo c >/proc/sysrq-trigger'"
FACTS = "hostname; cat /etc/machine-id /sys/class/net/eth0/address; ping -c1 -W20 vm0 >/dev/null"
STACK = """
services:
  db:
    <<: *base
    command: >
      sh -c 'trap "echo stopped >>/seed/runs; exit" USR1; echo began >>/seed/runs; sleep 999 & wait'
    stop_signal: SIGUSR1
    volumes: ["data:/seed"]
volumes: {data: }
"""


def run(user, vm, script, status=0):
    return user.sh(f"vclust run -w {vm} -- sh -ec '{script}'", status).out.split()


def states(user):
    return [vm["state"] for vm in user.json("vclust show --json")["vms"]]


def skew(user, vm):
    """Its clock less the host's, in minutes."""
    return round((int(run(user, vm, "date +%s")[0]) - time.time()) / 60)


def test_a_power_cut_keeps_what_was_synced_and_a_vm_comes_back_as_itself(vms):
    job = offline(vms).detach("--disk 64M:/data tiny:2")
    before = run(vms, "vm1", FACTS)
    waiting = vms.start("exec vclust run -w vm1 -- sh -c 'echo; exec sleep 999'")
    waiting.stdout.readline()
    vms.sh("vclust vm clock vm1 -1h")
    assert (skew(vms, "vm0"), skew(vms, "vm1")) == (0, -60)
    script = "[ ! -e /memory ] || sleep 999; cat /data/file"
    run(vms, "vm1", "mount -o remount,commit=600 /data; touch /memory")
    tasks = [vms.sh(f"vclust task submit -w vm1 -- sh -c '{script}'").out.strip() for _ in "ab"]
    run(vms, "vm1", "echo old >/data/file; sync; echo new >>/data/file")
    vms.sh("vclust vm kill vm1 && vclust vm kill vm1")
    assert (states(vms), len(processes("qemu-system"))) == (["running", "killed"], 1)
    assert b"the VM was killed" in waiting.communicate(timeout=30)[1]
    assert waiting.returncode == 125
    plain = vms.sh("vclust run -- hostname")
    assert (plain.out, plain.err) == ("vm0: vm0\n", "vclust: vm1: skipped, as it was killed\n")
    assert "was killed" in vms.sh("vclust run -w vm1 -- true", 125).err
    assert "vclust vm start vm1" in vms.sh("vclust vm pause vm1", 125).err
    assert "vm1: skipped" in vms.sh("vclust service start --settle .1 idle -- sleep 999").err
    vms.sh("vclust vm pause 'vm*' && vclust vm resume 'vm*'")

    vms.sh("vclust vm start vm1")
    assert run(vms, "vm1", f"{FACTS}; [ ! -e /memory ]") == before
    assert skew(vms, "vm1") == -60
    assert vms.sh(f"vclust task wait && vclust task output {','.join(tasks)}").out == "old\n" * 2

    vms.sh("vclust task submit -w vm1 -- sleep 999")
    vms.sh("vclust vm shutdown vm1 && vclust vm kill vm0")
    eventually(lambda: vms.json("vclust task list --json")[-1]["state"] == "pending")
    vms.sh("vclust task cancel --all")
    assert states(vms) == ["killed", "shut-down"]
    assert "every VM is off" in vms.sh("vclust run -- true", 125).err
    events = vms.sh("vclust logs").out
    for text in ("vm1 was killed", "vm1 is starting", "vm1 was shut down", "clock of vm1"):
        assert re.search(rf"^\d+-\d+-\d+ \d+:\d+:\d+ .*{text}", events, re.MULTILINE)

    vms.sh("vclust ckpt ck")
    assert vms.job(job)["state"] == "completed"
    vms.detach("-r ck")
    assert states(vms) == ["killed", "shut-down"]
    vms.sh("vclust cancel")


@slow
def test_a_checkpoint_keeps_the_disks_of_vms_that_are_off_and_each_state(vms):
    offline(vms).detach("--disk 64M:/data tiny:4")
    vms.sh("vclust run -- sh -c 'hostname >/data/name; sync' && vclust vm clock 'vm[0-1]' 10m")
    vms.sh("vclust vm kill vm0 && vclust vm pause vm1")
    vms.sh("vclust run -w vm2 -- poweroff", None)
    eventually(lambda: states(vms) == ["killed", "paused", "off", "running"])
    vms.sh("vclust ckpt --continue ck")
    assert states(vms) == ["killed", "paused", "off", "running"]
    assert "paused" in vms.sh("vclust vm monitor vm1 info status").out
    vms.sh("vclust cancel && vclust alloc -d -r ck")
    assert states(vms) == ["killed", "paused", "off", "running"]
    vms.sh("vclust vm start vm0,vm2 && vclust vm resume vm1")
    assert vms.lines("vclust run -- cat /data/name") == [f"vm{n}: vm{n}" for n in range(4)]
    assert [skew(vms, f"vm{n}") for n in range(3)] == [10, 10, 0]
    vms.sh("vclust cancel")


def test_a_paused_vm_stands_still_and_its_commands_go_on_afterwards(vms):
    offline(vms).detach("tiny,host,tiny")
    script = "echo; read word; echo $word; cut -d. -f1 /proc/uptime"
    waiting = vms.start(f"exec vclust run -w vm0 -- sh -c '{script}'")
    waiting.stdout.readline()
    run(vms, "vm2", "ping -c1 -W20 vm0")
    vms.sh("vclust vm pause vm0")
    assert states(vms) == ["paused", "running", "running"]
    run(vms, "vm2", "ping -c1 -W1 vm0", status=1)
    assert "is paused" in vms.sh("vclust run -w vm0 -- true", 125).err
    assert "vclust vm resume vm0" in vms.sh("vclust vm start vm0", 2).err
    assert vms.lines("vclust run -- echo") == ["vm1: ", "vm2: "]
    vms.sh("vclust vm resume vm0")
    assert waiting.communicate(b"again\n", 30)[0].split()[0] == b"again"
    for wrong, cause in {
        "kill vm0,vm1": "vm1: a host rank has no power",
        "clock vm0 soon": "'soon' is not an offset",
        "clock vm0 -99999d": "50 years at most",
        "start vm3": "there is no VM 'vm3'",
    }.items():
        assert cause in vms.sh(f"vclust vm {wrong}", 2).err
    assert states(vms) == ["running"] * 3
    vms.sh("vclust vm pause vm0 && vclust cancel")


def test_a_service_comes_back_with_its_vm_and_the_job_outlives_both(owner):
    def runs():
        return run(owner, "db", "cat /seed/runs; sync", status=None)

    owner.compose(STACK)
    job = owner.sh("vclust batch -f shop --exit-code-from db").out.strip()
    eventually(lambda: runs() == ["began"])
    owner.sh("vclust vm kill db")
    assert [it["state"] for it in owner.json("vclust service list --json")] == ["waiting"]
    owner.sh("vclust vm start db")
    eventually(lambda: runs() == ["began", "began"])
    stopping = owner.start("exec vclust vm shutdown db")
    eventually(lambda: "is shutting down" in owner.sh("vclust logs").out)
    owner.sh("vclust vm start db")
    assert stopping.wait(30) == 0
    eventually(lambda: runs() == ["began", "began", "stopped", "began"])
    assert owner.job(job)["state"] == "running"
    owner.sh("vclust vm monitor db stop && vclust cancel")
    assert "drives may lack" not in owner.job(job)["reason"]


@slow
def test_a_killed_vms_service_is_still_awaited_after_a_checkpoint(owner):
    owner.compose(STACK.replace("volumes: {", "  job: {<<: *base, command: 'true'}\nvolumes: {"))
    owner.sh("vclust batch -f shop")
    owner.sh("vclust vm kill db && vclust ckpt ck && vclust batch -r ck")
    listed = owner.json("vclust service list --json")
    assert [(it["name"], it["state"]) for it in listed] == [("db", "waiting"), ("job", "ended")]
    owner.sh("vclust vm start db")
    eventually(lambda: owner.json("vclust service list --json")[0]["state"] == "running")
    owner.sh("vclust snapshot take one && vclust service stop db && vclust rewind one")
    assert owner.json("vclust service list --json")[0]["state"] == "running"
    owner.sh("vclust cancel")


@slow
def test_verbs_wait_for_a_checkpoint(vms):
    offline(vms).detach("tiny:2")
    saving = vms.start("exec vclust ckpt --continue ck")
    eventually(lambda: find(vms.home, "files-*/.*"))
    vms.sh("vclust vm kill vm1")
    assert saving.wait(60) == 0
    vms.sh("vclust cancel")


@slow
def test_a_vm_that_has_powered_off_or_lost_its_qemu_starts_again(vms):
    offline(vms).detach("--disk 64M:/data tiny:3")
    vms.sh("vclust run -- sh -c 'echo kept >/data/file; sync'")
    vms.sh("vclust run -w vm1 -- poweroff", None)
    processes("qemu-system", "-vm2")[0].kill()
    eventually(lambda: states(vms) == ["running", "off", "failed"])
    vms.sh("vclust run -- true", 125)
    vms.sh("vclust vm start 'vm*'")
    assert vms.lines("vclust run -- cat /data/file") == [f"vm{n}: kept" for n in range(3)]
    vms.sh("vclust cancel")


def test_a_kill_cuts_short_a_shutdown_that_a_guest_ignores(bare):
    def boots():
        return bare.sh("vclust console -l").out.split("Booting")[1:]

    bare.detach("quick")
    eventually(lambda: "up" in "".join(boots()))
    assert "has no agent" in bare.sh("vclust vm clock vm0 1", 2).err
    asking = bare.start("exec vclust vm shutdown vm0")
    eventually(lambda: "vm0 is shutting down" in bare.sh("vclust logs").out)
    bare.sh("vclust vm kill vm0")
    assert b"has not shut down" in asking.communicate(timeout=30)[1]
    bare.sh("vclust vm start vm0")
    eventually(lambda: len(boots()) == 2)
    bare.sh("vclust cancel")


def test_a_panic_fails_the_job_if_it_is_to(vms):
    job = offline(vms).detach("--on-panic fail tiny")
    assert "sysrq triggered crash" in vms.sh(f"vclust run -- {PANIC}", 125).err
    assert "vm0 crashed, as its kernel panicked" in vms.sh(f"vclust wait {job}", 125).err


@slow
@pytest.mark.parametrize("policy", ["pause", "reboot"])
def test_a_guest_that_stays_down_is_held_or_reset_as_it_is_to(vms, policy):
    offline(vms).detach(f"--on-panic {policy} tiny")
    if policy == "reboot":
        run(vms, "vm0", "sysctl kernel.panic=0")
    vms.sh(f"vclust run -- {PANIC}", 125)
    if policy == "pause":
        eventually(lambda: states(vms) == ["panicked"])
        assert "paused" in vms.sh("vclust vm monitor vm0 info status").out
        vms.sh("vclust vm dump vm0 core && vclust reset vm0")
    eventually(lambda: states(vms) == ["running"], 120)
    vms.sh("vclust run -- true && vclust cancel")
