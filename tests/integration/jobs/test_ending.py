"""Every way in which a job ends releases everything. The `user` fixture checks that."""

import ctypes
import signal

import psutil
import pytest

from tests.support.terminal import Terminal
from tests.support.user import eventually, processes

WAIT = "sh -c 'echo ready; exec sleep 600'"
STUBBORN = 'trap "echo term >>heard" TERM; echo ready; while :; do sleep 0.1; done'


def started(user, script):
    process = user.start(script)
    assert process.stdout.readline().endswith(b"ready\n")
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("form", ["alloc tiny:2", "run -w vm0 --new tiny:2"])
def test_a_signal_ends_the_job(vms, form, number):
    client = started(vms, f"exec vclust {form} -- {WAIT}")
    client.send_signal(number)
    assert client.wait(30) == 128 + number
    assert not processes("qemu")
    assert vms.job(1)["exit_status"] == 128 + number


def test_a_signal_that_another_thread_takes_ends_the_job(user):
    client = started(user, f"exec vclust alloc host -- {WAIT}")
    threads = [thread.id for thread in psutil.Process(client.pid).threads()]
    assert ctypes.CDLL(None).tgkill(client.pid, threads[-1], signal.SIGTERM) == 0
    assert client.wait(30) == 143
    job = user.detach("host")
    processes("vclust.launcher")[0].terminate()
    assert "received SIGTERM" in user.sh(f"vclust wait {job}", 143).err


def test_ctrl_c_during_the_boot_ends_the_job(vms):
    for form in ("alloc", "alloc --detach"):
        with Terminal(vms, f"exec vclust {form} --cold tiny:2") as terminal:
            eventually(lambda: processes("qemu"))
            terminal.type("\x03")
            assert terminal.status() == 130
            assert not processes("qemu")


def test_ctrl_c_just_as_a_detached_launcher_starts_ends_the_job(user):
    code = """
import signal
from vclust.batch.local import allocation
from vclust.cli.main import main

def start_launcher(*arguments, start=allocation.start_launcher):
    start(*arguments)
    signal.raise_signal(signal.SIGINT)

allocation.start_launcher = start_launcher
main()
"""
    user.sh("python - alloc --detach -J unknown host", 130, feed=code.encode())
    eventually(lambda: user.job("unknown")["state"] == "cancelled")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_at_any_moment_of_the_start_leaves_nothing(user, number):
    for step in range(12):
        script = (
            f"timeout -s {number} {0.06 + 0.04 * step:.2f} vclust alloc -J n host:2 -- sleep 60"
        )
        assert user.sh(f"{script} &>/dev/null; vclust ps --json").out == "[]\n"
    user.sh("vclust alloc -J n host -- true")


def test_a_closed_terminal_ends_the_shell_and_the_job(user):
    with Terminal(user, "exec vclust alloc host", {"SHELL": "bash"}) as terminal:
        terminal.expect("(vclust 1)")
        terminal.type("sleep 600 &\r")
        eventually(lambda: processes("sleep 600"))
        terminal.hang_up()
        assert terminal.status() == 129


def test_nohup_keeps_the_job(user):
    client = started(user, "exec nohup vclust alloc host -- sh -c 'echo ready; read x; exit 3'")
    client.send_signal(signal.SIGHUP)
    assert user.lines("vclust run -- echo alive") == ["alive"]
    client.communicate(b"\n")
    assert client.returncode == 3


def test_cancelling_a_shell_gives_the_terminal_back(user):
    user.configure("grace-period: 1\n")
    script = "vclust alloc host; echo =$?; read line; echo read-$line"
    with Terminal(user, script, {"SHELL": "bash"}) as terminal:
        before = terminal.mode()
        terminal.expect("(vclust 1)")
        terminal.type("trap '' HUP; stty raw; expr 40 + 2; sleep 600\r")
        terminal.expect("42")
        user.sh("vclust cancel")
        terminal.expect("it was cancelled")
        assert terminal.mode() == before
        terminal.type("this\n")
        terminal.expect("read-this")


@pytest.mark.parametrize("template", ["host", "tiny --mount .:/root"])
def test_commands_get_term_then_a_grace_period_then_kill(vms, template):
    vms.configure("grace-period: 5\n")
    job = vms.detach(template)
    client = started(vms, f"exec vclust run -- sh -c '{STUBBORN}'")
    vms.sh(f"vclust cancel {job}")
    assert (vms.home / "heard").read_text() == "term\n"
    assert client.wait(10) == 137
    assert "it was cancelled" in vms.sh(f"vclust wait {job}", 143).err


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_run_says_that_the_jobs_end_has_ended_its_command(vms, how):
    vms.detach("tiny,host")
    client = started(vms, f"exec vclust run -- {WAIT}")
    assert client.stdout.readline().endswith(b"ready\n")
    if how == "cancel":
        vms.sh("vclust cancel")
    else:
        processes("vclust.launcher")[0].kill()
    assert client.wait(30) == 143
    assert client.stderr.read() == b"vclust: vm[0-1]: the command has ended with its job\n"
    assert vms.json("vclust ps --json") == []


def test_the_jobs_command_can_use_the_cluster_during_its_grace_period(user):
    script = 'trap "vclust run -- echo saved; exit 0" TERM; echo ready; sleep 600 & wait'
    client = started(user, f"exec vclust alloc host -- sh -c '{script}'")
    user.sh("vclust cancel")
    assert client.stdout.read() == b"saved\n"
    assert client.wait() == 143


def test_run_new_ends_a_command_that_ignores_the_signal(user):
    user.configure("grace-period: 1\n")
    client = started(user, f"exec vclust run --new host -- sh -c '{STUBBORN}'")
    client.terminate()
    assert client.wait(30) == 143


@pytest.mark.parametrize("form", ["alloc host", "run --new host"])
def test_the_time_limit_ends_the_job(user, form):
    assert "time limit" in user.sh(f"vclust {form} -t 0:05 -- sleep 600", 143).err
    assert user.job(1)["state"] == "timeout"


def test_the_time_limit_holds_for_a_suspended_alloc(user):
    user.configure("grace-period: 0.5\n")
    client = started(user, f"exec vclust alloc -t 0:08 host -- {WAIT}")
    client.send_signal(signal.SIGSTOP)
    eventually(lambda: not processes("vclust.node"))
    client.send_signal(signal.SIGCONT)
    assert client.wait(30) == 143


def test_what_a_trap_starts_has_the_rest_of_the_grace_period(user):
    script = 'trap "(sleep 1; echo saved) & exit" TERM; echo ready; sleep 600 & wait'
    client = started(user, f"exec vclust alloc host -- sh -c '{script}'")
    user.sh("vclust cancel")
    assert client.stdout.read() == b"saved\n"


def test_a_job_whose_local_directory_is_removed_ends(user):
    job = user.detach("host")
    user.sh("rm -r $VCLUST_LOCAL_DIR/clusters")
    eventually(lambda: not processes("vclust.launcher"))
    assert "was removed" in user.job(job)["reason"]


def test_processes_that_hide_end_with_the_job(user):
    user.configure("grace-period: 1\n")
    hide = "setsid env -i sh -c \"trap '' TERM; sleep 600\" <&- >&- 2>&- &"
    user.write("hide", hide)
    user.sh("vclust run --new host -- sh hide")
    user.sh("vclust wait $(vclust batch host -- sh -c 'setsid sleep 600 & env -i sleep 601 &')")
    user.sh("vclust alloc host -- sh -c 'sleep 600 &'")
    assert not processes("sleep 60")


def test_a_daemon_started_from_alloc_is_the_users_own(user):
    user.sh("vclust alloc host -- setsid -w sh -c 'sleep 600 <&- >&- 2>&- &'")
    (daemon,) = processes("sleep 600")
    daemon.kill()


def test_the_job_ends_when_its_last_vm_powers_off(vms):
    job = vms.detach("tiny:2")
    assert vms.sh("vclust run -w vm0 -- poweroff", None).returncode in (0, 143)  # by its own TERM
    eventually(lambda: [vm["state"] for vm in vms.job(job)["vms"]] == ["off", "running"])
    assert "powered off" in vms.sh("vclust run -w vm0 -- true", 125).err
    vms.sh("vclust run -w vm1 -- poweroff -f", None)
    assert "last VM powered off" in vms.sh(f"vclust wait {job}").err
    assert vms.job(job)["state"] == "completed"


def test_a_killed_qemu_is_reported_by_name_and_the_rest_go_on(vms):
    job = vms.detach("tiny:2")
    client = started(vms, f"exec vclust run -w vm1 -- {WAIT}")
    processes("qemu", "-vm1")[0].kill()
    assert b"vm1" in client.stderr.read()
    assert client.wait() == 125
    eventually(lambda: [vm["state"] for vm in vms.job(job)["vms"]] == ["running", "failed"])
    assert vms.lines("vclust run -w vm0 -- hostname") == ["vm0"]
    processes("qemu", "-vm0")[0].terminate()
    assert "vm0 failed: QEMU" in vms.sh(f"vclust wait {job}", 125).err


def test_a_frozen_vm_holds_up_neither_a_timeout_nor_the_end(vms):
    vms.configure("grace-period: 0.5\n")
    job = vms.detach("tiny")
    processes("qemu")[0].suspend()
    assert "does not answer" in vms.sh("vclust run --timeout 0.5 -- true", 124).err
    vms.sh(f"vclust cancel {job}")


@pytest.mark.parametrize("victims", ["launcher", "node", "launcher node", "launcher node guest"])
def test_after_sigkill_no_qemu_survives_and_the_next_command_clears_the_rest(vms, victims):
    job = vms.sh("vclust batch -J n tiny,host -- sleep 600").out.strip()
    client = started(vms, f"exec vclust run -w vm1 -- {WAIT}")
    doomed = [process for name in victims.split() for process in processes(f"vclust.{name}")]
    for action in ("suspend", "kill"):
        for process in doomed:
            getattr(process, action)()
    eventually(lambda: not processes("qemu"))
    assert client.wait(30) in (125, 143)
    if victims == "node":
        assert "node agent" in vms.sh(f"vclust wait {job}", 125).err
    assert vms.json("vclust ps --json") == []
    assert vms.leftovers(4) == []
    assert vms.job(job)["state"] == ("failed" if victims == "node" else "lost")
    vms.sh("vclust alloc -J n host -- true")


def test_wait_notices_a_killed_launcher(user):
    job = user.detach("host")
    waiter = user.start(f"exec vclust wait {job}")
    eventually(lambda: any(process.num_threads() > 1 for process in processes("vclust wait")))
    processes("vclust.launcher")[0].kill()
    assert waiter.wait(30) == 125
    assert b"launcher was killed" in waiter.stderr.read()


def test_a_killed_host_agent_fails_its_rank_and_leaves_nothing(user):
    job = user.detach("host")
    client = started(user, f"exec vclust run -- env -i {WAIT}")
    processes("vclust.guest")[0].kill()
    assert client.wait(30) == 125
    assert "vm0 failed: its agent was killed" in user.sh(f"vclust wait {job}", 125).err


IMPATIENT = """python -c '
from vclust.client.run import watchdog
from vclust.cli.main import main
watchdog.SILENCE_SECONDS = 1
main()'"""


def test_a_command_gives_up_on_a_stopped_node_agent_unless_it_has_begun(user):
    user.configure("grace-period: 0.5\n")
    user.detach("host")
    patient = started(user, f"exec {IMPATIENT} run -- sh -c 'echo ready; read line'")
    timed = started(user, f"exec {IMPATIENT} run --timeout 2 -- {WAIT}")
    (agent,) = processes("vclust.node")
    agent.suspend()
    assert "no answer from its node agent" in user.sh(f"{IMPATIENT} run -- true", 125).err
    assert timed.wait(30) == 124
    agent.resume()
    patient.communicate(b"\n", 30)
    assert patient.returncode == 0
    user.sh("vclust cancel")


def test_a_result_is_recorded_where_no_new_file_can_be_made(user):
    directory = "$(echo .local/state/vclust/jobs/*/1)"
    user.sh(f"vclust alloc host -- sh -c 'chmod 500 {directory}; exit 7'", 7)
    user.sh(f"chmod 700 {directory}")
    assert (user.job(1)["state"], user.job(1)["exit_status"]) == ("failed", 7)


def test_a_launcher_that_cannot_take_over_records_why(user):
    """The pipes hold the client up after it has registered the job, until the launcher starts."""
    user.sh(
        f"""mkfifo out err; vclust batch -o out -e err host &
        exec 3<out; cluster=$(find {user.local} -path '*/clusters/*' -prune)
        chmod 500 $cluster; cat err; chmod 700 $cluster; wait $!"""
    )
    ended = user.json("vclust wait --json 1", status=125)
    assert ended["state"] == "failed"
    assert ended["reason"].startswith("cannot write ")
    assert "Permission denied" in ended["reason"]


def test_a_job_whose_directory_is_removed_ends(user):
    job = user.detach("host")
    user.sh(f"mv {user.job(job)['directory']} gone && rm -r gone")
    eventually(lambda: not processes("vclust.launcher") and not processes("vclust.node"))
