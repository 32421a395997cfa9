"""A real launcher and real clients, with simulated hosts."""

import json

import pytest

from tests.support.accounts import CHECKOUT

WORK = """
set -e
vclust run -- hostname >names
vclust run -w vm1,vm2 -- solicit
vclust run -- ping
vclust service list >/dev/null
ls /proc/$PPID/fd | wc -l >files
"""
STREAMS = """
set -e
seq 20000 | vclust run -- cat | cut -d' ' -f2 | sort -n | uniq -c | awk '{print $1}' | uniq -c
mkfifo in out; exec 3<>in; echo ready >&3
vclust run -- cat <in >out & exec 4<out; head -$1 <&4 >/dev/null
kill -TERM $!; wait $! || echo status $?
vclust run -- vanish $(($1 - 1)) 2>&1 || echo status $?
echo ready >&3; vclust run -- cat <in >out 2>errors & exec 4<out; head -$1 <&4 >/dev/null
python -c "import psutil; psutil.Process($!).children()[0].kill()"
kill -TERM $!; wait $! || :
yes true | head -$1 >tasks; vclust task submit -W --from tasks >/dev/null
"""


def simulate(user, hosts, files, script):
    user.write("script", script)
    command = f"python -m tests.support.wide {hosts} {files} bash script {hosts}"
    return user.sh(command, env={"PYTHONPATH": str(CHECKOUT)}, timeout=280).out


@pytest.mark.parametrize(
    ("hosts", "files"), [(100, 160), pytest.param(1000, 1024, marks=pytest.mark.slow)]
)
def test_connections_and_messages_are_so_many_for_each_host(user, hosts, files):
    simulate(user, hosts, files, WORK)
    names = (user.home / "names").read_text().splitlines()
    assert sorted(it.split() for it in names) == sorted([f"vm{n}:", f"n{n}"] for n in range(hosts))
    assert int((user.home / "files").read_text()) < files // 2 + 40
    assert json.loads((user.home / "counts.json").read_text()) == {
        "orders": 2,
        "events": 3 * hosts,
        "calls connections": hosts,
        "calls": hosts,
        "streams connections": 2 * hosts + 2,
        "commands": 2 * hosts + 2,
        "trunks at the start": hosts,
        "trunk connections": 2 * hosts - 1,  # the first two hosts have one already
        "frames": 4 * hosts + 2 * (hosts - 1),
    }


@pytest.mark.slow
def test_input_signals_losses_and_tasks_pass_through_several_carriers(user):
    hosts = 150
    said = simulate(user, hosts, 160, STREAMS).splitlines()
    assert said[0].split() == ["20000", str(hosts)]
    assert said[1] == "status 143"
    assert f"vm{hosts - 1}: " in said[2]
    assert "lost, with its node agent" in said[2]
    assert said[3] == "status 125"
    assert "that carried its connection has ended" in (user.home / "errors").read_text()
    assert json.loads((user.home / "counts.json").read_text())["notes"] == 2 * hosts
