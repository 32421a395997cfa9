"""Services, and joining them and tasks."""

import pytest

from tests.support.terminal import Terminal
from tests.support.user import eventually, processes

START = "vclust service start --settle 0"


@pytest.fixture
def three(user):
    user.configure("grace-period: 1\n")
    user.env["VCLUST_JOB_ID"] = user.detach("host:3")
    yield user
    user.sh("vclust cancel")


def listed(user, arguments=""):
    found = user.json(f"vclust service list --json {arguments}")
    return [f"{it['name']} {it['vm']} {it['state']}" for it in found]


def test_a_service_has_its_surroundings_and_one_that_dies_at_start_shows_its_errors(one):
    show = "echo $A $B $PWD $VCLUST_SERVICE $(ulimit -c); echo err >&2; exec sleep 100"
    init = "export B=$((6 * 7)); set -- clobbered; exec 2>&1"
    one.sh(f"vclust service start web --env A=1 --cwd /tmp --init '{init}' -- sh -c '{show}'")
    eventually(lambda: "err" in one.lines("vclust service logs web"))
    assert one.lines("vclust service logs web") == ["1 42 /tmp web 0", "err"]
    assert "web is running already" in one.sh(f"{START} web -- sleep 1", 2).err
    start = "vclust service start --settle 60 bad"
    died = one.sh(f"{start} --core-dumps -- sh -c 'echo port $(ulimit -c) >&2; exit 3'", 1)
    hard = one.sh("vclust run -- sh -c 'ulimit -H -c'").out
    assert f"vm0: bad ended at once (status 3):\nport {hard}" in died.err
    assert (
        "no such\nits init command failed"
        in one.sh(f"{start} --init 'echo no such >&2; false' -- true", 1).err
    )
    assert "not found" in one.sh(f"{start} -- nowhere", 1).err
    assert listed(one) == ["web vm0 running", "bad vm0 ended"]
    assert one.sh("vclust service list bad").out.split()[7:11] == ["bad", "vm0", "ended", "127"]
    assert one.json("vclust service stop web --json")[0]["status"] == 143


def test_services_are_chosen_by_name_tag_and_vm_and_stopped_with_a_signal(three):
    polite = 'trap "echo got USR1; exit 7" USR1; echo up; while :; do sleep 0.05; done'
    deaf = 'trap "" USR1; (setsid sleep 1001 &); echo up; sleep 1002'
    three.sh(f"""set -e
        {START} db -w 'vm[0-1]' --tag back --tag disk -- sh -c '{polite}'
        {START} web -w vm1 -w vm2 --tag back -- sh -c '{deaf}'
        {START} other -w vm0 -- sleep 1003
        for name in db web; do
            until [ $(vclust service logs $name | grep -c up) = 2 ]; do :; done
        done""")
    assert listed(three, "--tag disk") == ["db vm0 running", "db vm1 running"]
    assert listed(three, "-w vm1") == ["db vm1 running", "web vm1 running"]
    assert "Did you mean 'web'" in three.sh("vclust service stop db wbe", 2).err
    assert "Choose one with -w" in three.sh("vclust attach db", 2).err
    stopped = three.json("vclust service stop --tag back -s usr1 --timeout 4 --json")
    assert [(it["name"], it["status"]) for it in stopped] == [
        ("db", 7),
        ("db", 7),
        ("web", 137),
        ("web", 137),
    ]
    assert [it.cmdline() for it in processes("sleep 100")] == [["sleep", "1003"]]
    three.sh("vclust cancel")
    assert "vm1: got USR1" in three.sh("vclust service logs db").out


@pytest.mark.parametrize("what", ["service", "task"])
def test_attach_replays_a_bounded_backlog_and_can_leave_and_return(three, what):
    shell = "--pty -w vm1 -- sh -c 'seq 30000; exec sh'"
    word = "work" if what == "service" else "1"
    three.sh(f"{START} work {shell}" if what == "service" else f"vclust task submit {shell}")
    with Terminal(three, f"vclust attach {word}") as first:
        first.expect("30000\r\n")
        first.type("A=$((6 * 7)); echo set-$A\n")
        first.expect("set-42")
        first.type("\x1d")
        assert first.status() == 0
    with Terminal(three, f"stty rows 31 cols 99; vclust attach {word}") as second:
        second.expect("set-42")
        assert "\n25000\r" in second.seen
        assert "\n10000\r" not in second.seen
        second.type("stty size; exit $A\n")
        second.expect("31 99")
        assert second.status() == 42
    assert word in three.sh(f"vclust attach {word}", 2).err


def test_attach_follows_a_command_without_a_terminal_and_a_signal_only_leaves(three):
    three.sh(f"{START} log -w vm0 -- sh -c 'echo out; echo err >&2; exec sleep 100'")
    client = three.start("exec vclust attach log")
    assert (client.stdout.readline(), client.stderr.readline()) == (b"out\n", b"err\n")
    client.terminate()
    assert client.wait(30) == 0
    assert listed(three) == ["log vm0 running"]
