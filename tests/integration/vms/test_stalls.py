"""A guest that panics, halts, freezes or is stopped says so, and holds nothing up."""

import signal

import pytest

from tests.support.guests import offline, templates
from tests.support.user import TWO_CPUS, eventually, processes

PANIC = "echo c >/proc/sysrq-trigger"
WATCHDOG = "printf '\\17' | dd of=/dev/port bs=1 seek=1091"


def states(user):
    return [vm["state"] for vm in user.json("vclust show --json")["vms"]]


def qemu_of(vm):
    return processes("qemu", f"-{vm} ")[0]


def test_a_panic_fails_its_command_or_task_at_once_and_shows_the_oops(vms):
    offline(vms).detach("tiny")
    error = vms.sh(f"vclust run -- sh -c '{PANIC}'", 125).err
    assert "its kernel panicked: sysrq triggered crash" in error
    assert "sysrq_handle_crash" in error
    vms.sh("vclust run -- true")
    vms.sh(f"vclust task submit --wait -- sh -c '{PANIC}'", 1)
    task = vms.json("vclust task show --json 1")
    assert (task["attempts"], "kernel panicked" in task["reason"]) == (1, True)
    assert "sysrq_handle_crash" in vms.sh("vclust task output 1").err
    (log,) = vms.home.glob(".local/state/vclust/jobs/*/1/logs/vclust.log")
    assert log.read_text().count("sysrq_handle_crash") == 2
    once = f"[ $VCLUST_TASK_ATTEMPT = 2 ] || {PANIC}"
    vms.sh(f"vclust task submit --wait --retries 1 -- sh -c '{once}'")
    vms.sh("vclust cancel")


def test_an_mpi_task_that_crashes_another_of_its_vms_is_not_queued_again(vms):
    mpirun = f"sh -c '$VCLUST_RSH vm1 \"{PANIC}\"' %{{slots}} %{{machinefile}}"
    offline(vms, f"mpirun: {mpirun}").detach("tiny:2")
    vms.sh("vclust task submit --wait --mpi -c 2 -- unused", 1)
    task = vms.json("vclust task show --json 1")
    assert task["attempts"] == 1
    assert task["reason"].startswith("vm1 crashed, as its kernel panicked")
    vms.sh("vclust cancel")


def test_a_task_that_comes_just_after_a_panic_is_not_blamed_for_it(vms):
    offline(vms).detach("tiny:2")
    crashing = vms.start(f"exec vclust run -w vm0 -- sh -c 'sysctl kernel.panic=0; {PANIC}'")
    eventually(lambda: "Kernel panic" in vms.sh("vclust logs -w vm0").out)
    vms.sh("vclust task submit --wait -- true")
    assert vms.json("vclust task show --json 1")["vms"] == ["vm1"]
    crashing.communicate(timeout=30)
    vms.sh("vclust cancel")


@pytest.mark.slow
def test_a_guest_that_stays_down_after_a_panic_shows_so_until_it_is_reset(vms):
    offline(vms).detach("tiny")
    vms.sh("vclust run -- sh -c 'echo Kernel panic - not syncing: a quote >/dev/console; sleep 6'")
    error = vms.sh(f"vclust run -- sh -c 'sysctl kernel.panic=0; {PANIC}'", 125).err
    assert "its kernel panicked: sysrq triggered crash" in error
    eventually(lambda: states(vms) == ["panicked"])
    assert "kernel panicked" in vms.sh("vclust run -- true", 125).err
    vms.sh("vclust reset vm0 && vclust run -- true && vclust cancel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "cause"),
    [("halted", "halt -f"), ("stopped", WATCHDOG)],
    ids=["halted", "stopped"],
)
def test_the_tasks_of_a_vm_that_stops_move_and_ckpt_refuses_it_at_once(vms, state, cause):
    """A watchdog stops its VM as an internal error of KVM's would."""
    options = "[-device, ib700, -action, watchdog=pause]" if state == "stopped" else "[]"
    templates(offline(vms), f"t: {{image: tiny, custom-args: {options}}}")
    vms.detach("t:2")
    vms.write("cases", f"[ $VCLUST_TASK_ATTEMPT = 2 ] || {{ {cause}; sleep 1000; }}")
    vms.sh("vclust task submit --wait --from cases", timeout=40)
    assert vms.json("vclust task show --json 1")["vms"] == ["vm1"]
    eventually(lambda: states(vms) == [state, "running"])
    assert state in vms.sh("vclust ckpt ck", 2, timeout=30).err
    vms.sh("vclust reset vm0 && vclust run -- true && vclust cancel")


@pytest.mark.slow
def test_a_frozen_vm_holds_up_no_other_and_no_signal_and_loses_its_tasks(vms):
    offline(vms).detach("tiny:2")
    kept, signalled = (
        vms.start("exec vclust run -w vm0 -- sh -c 'echo; read line; echo $line'") for _ in "12"
    )
    for client in (kept, signalled):
        client.stdout.readline()
    vms.sh("vclust task submit -- sh -c '[ $VCLUST_TASK_ATTEMPT = 2 ] || sleep 1000'")
    (qemu := qemu_of("vm0")).suspend()
    saving = vms.start("exec vclust ckpt ck")
    eventually((vms.home / "ck").exists)
    vms.sh("vclust run -w vm1 -- true")
    assert saving.poll() is None
    signalled.send_signal(signal.SIGTERM)
    assert b"does not answer" in signalled.communicate(timeout=40)[1]
    assert b"vm0 gave no answer" in saving.communicate(timeout=40)[1]
    vms.sh("vclust task wait")
    eventually(lambda: states(vms) == ["frozen", "running"])
    assert b"vm0 gave no answer" in kept.stderr.readline()
    qemu.resume()
    assert kept.communicate(b"late\n", 30)[0] == b"late\n"
    eventually(lambda: states(vms) == ["running", "running"])
    vms.sh("vclust cancel")


def test_a_signal_ends_a_command_that_waits_for_its_vm_to_boot(vms):
    offline(vms).detach("tiny")
    vms.sh("vclust reset vm0")
    (qemu := qemu_of("vm0")).suspend()
    vms.sh("timeout --preserve-status 2 vclust run -- touch /ran", 143, timeout=30)
    qemu.resume()
    vms.sh("vclust run -- test ! -e /ran && vclust cancel")


@pytest.mark.slow
def test_a_kernel_can_rewrite_the_code_that_its_other_cpu_runs(vms):
    """Each change of that setting patches the scheduler, which the pipeline keeps busy."""
    script = """
        taskset 2 sh -c 'dd if=/dev/zero bs=1 | dd of=/dev/null bs=1' >/dev/null 2>&1 &
        taskset -p 1 $$ >/dev/null
        for n in $(seq 1000); do echo $((n % 2)) >/proc/sys/kernel/sched_schedstats || exit; done
        pidof dd >/dev/null && kill $! && echo $n
    """
    done = offline(vms).sh(
        f"vclust run --new tiny {TWO_CPUS} -- sh -s", feed=script.encode(), timeout=280
    )
    assert done.out == "1000\n"
