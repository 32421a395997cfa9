"""`run` as a member of a shell pipeline."""

import os
import random
import signal

import psutil
import pytest

from tests.support.terminal import Terminal
from tests.support.user import eventually, processes
from vclust.system.machine.topology import cores


def test_one_rank_passes_streams_and_status_through_byte_for_byte(one):
    data = random.Random(1).randbytes(3 << 20)
    result = one.sh("vclust run -- sh -c 'cat; printf \"e\\377\" >&2; exit 22'", 22, feed=data)
    assert result.stdout == data
    assert result.stderr == b"e\xff"


def test_arguments_stay_text(one):
    words = r"""'a b' '' '$HOME' '*' '-w' -- $'\xff\n;'"""
    result = one.sh(f"vclust run -- printf '[%s]' {words}")
    assert result.stdout == b"[a b][][$HOME][*][-w][--][\xff\n;]"
    assert one.lines("vclust run echo -w a --") == ["-w a --"]


def test_statuses_are_those_of_a_shell(one):
    assert "nonesuch: command not found" in one.sh("vclust run -- nonesuch", 127).err
    assert "write -w vm0" in one.sh("vclust run vm0 hostname", 127).err
    assert "write sh -c before it" in one.sh("vclust run 'echo hi | wc'", 127).err
    assert "Permission denied" in one.sh("vclust run -- /etc/passwd", 126).err
    assert "cannot enter /nowhere" in one.sh("vclust run --cwd /nowhere -- true", 126).err
    assert "no user 'ghost'" in one.sh("vclust run --user ghost -- true", 126).err
    assert one.sh("vclust run -- sh -c 'kill -KILL $$'", 137).err == ""
    one.sh("vclust run -- sh -c 'echo exit 5 >plain; chmod +x plain'")
    one.sh("vclust run -- ./plain", 5)


def test_environment_and_directory(one):
    script = "vclust run --env A='1=2 3' --env B --cwd /proc -- sh -c 'pwd; env'"
    found = one.lines(script, env={"B": "passed", "SECRET": "mine"})
    job = one.env["VCLUST_JOB_ID"]
    expected = ["/proc", "A=1=2 3", "B=passed", f"VCLUST_JOB_ID={job}", "VCLUST_JOB_NAME="]
    assert {*expected, "VCLUST_RANK=0", "VCLUST_COUNT=1"} <= set(found)
    assert ("SECRET=mine" in found) == (one.template == "host")
    assert one.lines("vclust run -- pwd") == [str(one.home) if one.template == "host" else "/root"]


def test_a_reader_that_leaves_breaks_the_commands_pipe(one):
    result = one.sh("vclust run -- yes | head -n 2", 141)
    assert (result.out, result.err) == ("y\ny\n", "")


def test_endless_input_ends_with_the_command(one):
    assert one.sh("vclust run -- head -c 3 </dev/zero").stdout == bytes(3)


def test_a_stalled_reader_holds_up_only_its_own_command_and_loses_nothing(one):
    stalled = one.start("exec vclust run -- head -c 20000000 /dev/zero")
    assert stalled.stdout.read(1) == b"\0"
    assert one.lines("vclust run -- sh -c 'sleep 1; pidof head | wc -w'") != ["0"]
    assert len(stalled.stdout.read()) == 20000000 - 1
    assert stalled.wait() == 0


def test_output_written_before_the_exit_survives_a_reader_slower_than_the_linger(one):
    script = "vclust run -- sh -c 'sleep 60 & head -c 2120000 /dev/zero' | (sleep 2.5; wc -c)"
    assert one.lines(script) == ["2120000"]


def test_a_background_process_neither_holds_run_nor_dies_with_it(one):
    one.sh("vclust run -- sh -c '(sleep 1.5; echo late; touch survived) &'")
    one.sh("vclust run --timeout 20 -- sh -c 'until [ -e survived ]; do sleep 0.1; done'")


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_signals_reach_the_command(one, name):
    script = f'trap "echo caught; exit 7" {name}; echo ready; while :; do sleep 0.1; done'
    client = one.start(f"exec vclust run -- sh -c '{script}'")
    assert client.stdout.readline() == b"ready\n"
    client.send_signal(signal.Signals[f"SIG{name}"])
    assert client.stdout.read() == b"caught\n"
    assert client.wait() == 7


def test_a_killed_client_takes_its_command_along(one):
    client = one.start("exec vclust run -- sh -c 'trap \"\" TERM; sleep 600 & echo $!; wait'")
    pid = int(client.stdout.readline())
    one.sh(f"vclust run -- kill -0 {pid}")
    client.kill()
    one.sh(f"vclust run --timeout 20 -- sh -c 'while kill -0 {pid}; do sleep 0.1; done'")


def test_timeout_sends_term_and_then_kill(one):
    script = 'trap "echo term" TERM; while :; do sleep 0.1; done'
    result = one.sh(f"vclust run --timeout 4 -- sh -c '{script}'", 124)
    assert result.out == "term\n"
    assert "timed out after 4 s" in result.err


def test_pty_follows_resizes_passes_ctrl_c_and_is_restored(one):
    script = 'trap "stty size" WINCH; stty size; read x; echo got-$x; while :; do sleep 0.1; done'
    with Terminal(one, f"read; exec vclust run --pty -- sh -c '{script}'") as terminal:
        before = terminal.mode()
        terminal.type("\n")
        terminal.expect("24 80")
        assert terminal.mode() != before
        terminal.type("this\r")
        terminal.expect("got-this")
        terminal.resize(40, 132)
        terminal.expect("40 132")
        terminal.type("\x03")
        assert terminal.status() == 130
        assert terminal.mode() == before


def test_pty_works_without_a_terminal_here(one):
    result = one.sh("vclust run --pty -- sh -c 'tty; wc -c; exit 3'", 3, feed=b"unfinished")
    assert "/dev/pts/" in result.out
    assert "10\r\n" in result.out
    assert "42" in one.sh("vclust run --pty --timeout 30 -- sh", feed=b"cat; expr 40 + 2\n").out


@pytest.mark.slow
def test_memory_does_not_grow_with_the_output(user):
    job = user.detach("host")
    client = user.start("exec vclust run -- sh -c 'head -c 3G /dev/zero; cat'")
    for _ in range(3 << 10):
        assert len(client.stdout.read(1 << 20)) == 1 << 20
    for process in [
        psutil.Process(client.pid),
        *processes("vclust.node"),
        *processes("vclust.guest"),
    ]:
        with open(f"/proc/{process.pid}/status") as status:
            assert int(status.read().partition("VmHWM:")[2].split()[0]) < 60_000
    assert client.communicate() == (b"", b"")
    user.sh(f"vclust cancel {job}")


def test_several_ranks_get_labels_and_the_highest_status(user):
    script = 'printf "a\\nb$VCLUST_RANK"; echo e >&2; exit $((VCLUST_RANK % 2 * 9))'
    result = user.sh(f"vclust run --new host:3 -- sh -c '{script}'", 9)
    expected = ["vm0: a", "vm0: b0", "vm1: a", "vm1: b1", "vm2: a", "vm2: b2"]
    assert sorted(result.out.splitlines()) == expected
    assert sorted(result.err.splitlines()) == [
        "vclust: vm1: exited with status 9",
        *(f"vm{rank}: e" for rank in range(3)),
    ]


def test_lines_of_several_ranks_are_never_mixed(user):
    found = user.lines("vclust run --new host:4 -- seq 200000")
    assert found == sorted(f"vm{rank}: {n + 1}" for rank in range(4) for n in range(200000))


def test_every_rank_gets_the_input_even_if_one_closes_it(user):
    script = "if [ $VCLUST_RANK = 0 ]; then exec <&-; until [ -e done ]; do sleep 0.1; done; "
    script += "else wc -c; touch done; fi"
    found = user.lines(f"vclust run --new host:3 -- sh -c '{script}'", feed=bytes(9_000_000))
    assert found == ["vm1: 9000000", "vm2: 9000000"]


def test_w_chooses_ranks_and_b_folds_equal_outputs(user):
    job = user.detach("host:5")
    assert user.lines("vclust run -w 'vm[1-3]!vm2' -- echo x") == ["vm1: x", "vm3: x"]
    assert user.lines("vclust run -w vm4 -- printenv VCLUST_RANK") == ["4"]
    folded = user.sh("vclust run -b -- sh -c 'echo same; sleep 0.1; printf $((VCLUST_RANK / 4))'")
    rule = "-" * 15
    assert folded.out == f"{rule}\nvm[0-3] (4)\n{rule}\nsame\n0\n{rule}\nvm4\n{rule}\nsame\n1\n"
    assert "This job has vm[0-4]" in user.sh("vclust run -w vm5 -- true", 2).err
    assert "--pty needs one VM" in user.sh("vclust run --pty -- true", 2).err
    user.sh(f"vclust cancel {job}")


def test_a_full_disk_for_the_output_is_reported(user):
    assert "No space left" in user.sh("vclust run --new host -- yes >/dev/full", 125).err


def test_closed_streams_are_harmless(user):
    user.sh("vclust run --new host -- sh -c 'cat; echo out; echo err >&2; exit 4' <&- >&- 2>&-", 4)


def test_term_ends_run_although_its_reader_has_stalled(user):
    client = user.start("exec vclust run --new host -- yes")
    assert client.stdout.read(1)
    eventually(lambda: processes("yes") and all(p.status() == "sleeping" for p in processes("yes")))
    client.terminate()
    assert client.wait(30) == 143


def test_a_background_run_leaves_the_terminal_alone_until_it_is_in_the_foreground(user):
    run = "vclust run --new host -- sh -c 'echo ready; read x; echo run-got-$x'"
    # Its own descriptors are then past 1023, the last that `select` takes.
    crowd = 'ulimit -n 2048; for fd in {3..1100}; do eval "exec $fd</dev/null"; done'
    script = f"set -m; ({crowd}; exec {run}) & read a; echo shell-got-$a; fg"
    with Terminal(user, script) as terminal:
        terminal.expect("ready")
        terminal.type("one\n")
        terminal.expect("shell-got-one")
        terminal.type("two\n")
        terminal.expect("run-got-two")
        assert terminal.status() == 0


def test_ctrl_c_stops_a_script_that_runs_vclust(user):
    loop = "for i in 1 2; do vclust run --new host -- sh -c 'echo ready; exec sleep 600'; done"
    with Terminal(user, loop) as terminal:
        terminal.expect("ready")
        terminal.type("\x03")
        assert terminal.status() == -signal.SIGINT


def test_b_shows_what_it_has_when_it_gives_up_on_a_command(user):
    user.configure("grace-period: 1\n")
    script = 'trap "" TERM; echo partial; sleep 0.2; echo ready >&2; sleep 600'
    client = user.start(f"exec vclust run --new host -b -- sh -c '{script}'")
    assert client.stderr.readline() == b"vm0: ready\n"
    client.terminate()
    assert client.stdout.read().endswith(b"partial\n")
    assert client.wait() == 143


def test_a_host_rank_refuses_another_user(user):
    assert user.lines(f"vclust run --new host --user {user.account.name} -- id -u") == [
        str(user.account.uid)
    ]
    assert "runs commands as you" in user.sh("vclust run --new host --user root -- id", 126).err


def test_run_and_help_load_nothing_heavy(user):
    user.configure("grace-period: 2\n")
    job = user.detach("host")
    for arguments in ("run -- true", "--help"):
        imports = user.sh(f"vclust {arguments}", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
        loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "vclust.cli.main" in loaded
        assert ("click" in loaded) == ("inspect" in loaded) == (arguments == "--help")
        assert not loaded & {"grpc", "etcd3", "yaml", "jsonschema", "asyncio", "psutil"}
    user.sh(f"vclust cancel {job}")


def test_a_node_agent_loads_nothing_heavy_ahead_of_its_order(user):
    imports = user.sh("true | python -X importtime -m vclust.node vms remote").err
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "vclust.node.vm.rank" in loaded
    assert not loaded & {"grpc", "yaml", "jsonschema", "click", "psutil"}


def test_core_set_gives_each_rank_its_own_core(user):
    allowed = os.sched_getaffinity(0)
    usable = [(i, core.cpus) for i, core in enumerate(cores(allowed)) if core.cpus][:2]
    show = "-- python -c 'import os; print(sorted(os.sched_getaffinity(0)))'"
    indices = ",".join(str(index) for index, _ in usable)
    found = user.lines(f"vclust run --new host:{len(usable)} --core-set {indices} {show}")
    assert [line.split(": ")[-1] for line in found] == [str(sorted(cpus)) for _, cpus in usable]
    assert user.lines(f"vclust run --new host {show}") == [str(sorted(allowed))]


def test_a_terminal_that_is_not_the_controlling_one_is_read(user):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"typed\n")
    client = user.start("vclust run --new host -- head -n1", stdin=terminal)
    output = client.communicate(timeout=60)[0]
    os.close(keyboard)
    os.close(terminal)
    assert output == b"typed\n"


def test_only_in_tiny_is_a_missing_shell_or_library_explained(one):
    one.write("needy", "#!/no/bash\n", 0o755)
    one.sh("vclust cp needy vm0:copy")
    for command in ("./copy", "env ./copy"):
        error = one.sh(f"vclust run -- {command}", 127).err
        assert ("hostfs" in error and "--image" in error) == (one.template == "tiny")
    for said in (
        one.sh("vclust task submit --name needy -W -- ./copy; vclust task list --name needy").out,
        one.sh("vclust service start needy --settle 60 -- ./copy", 1).err,
    ):
        assert ("hostfs" in said) == (one.template == "tiny")
