"""`cp`, `nc`, `console` and `reset`, which need no sshd."""

import os

import pytest

from tests.support.guests import offline
from tests.support.terminal import Terminal


@pytest.fixture
def two(vms):
    job = offline(vms).detach("tiny:2")
    yield vms
    vms.sh(f"vclust cancel {job}")


def test_trees_go_in_and_come_back_as_they_were(two):
    two.write("tree/sub dir/-é\n", os.urandom(3 << 20), 0o751)
    two.sh("cd tree; ln -s /etc/passwd link; ln sub*/* twin; mkdir empty; touch -d 2020-02-02 twin")
    two.sh(
        "vclust cp tree 'vm[0-1]:/tmp' && vclust cp tree vm1:renamed && vclust cp tree/twin vm1:"
    )
    two.sh("vclust cp vm0:/tmp/tree back && mkdir into && vclust cp vm1:renamed 'vm1:~/twin' into")
    listing = "find . -printf '%p %m %l %n\\n' -type f -printf '%Ts\\n' -exec cksum {} + | sort"
    before, *after = (two.sh(f"cd {it}; {listing}").out for it in ("tree", "back", "into/renamed"))
    assert after == [before, before]
    two.sh(
        "cmp into/twin tree/twin; vclust cp tree/. vm0:/mnt && vclust run -w vm0 -- ls /mnt/twin"
    )
    for command, status, cause in (
        ("nothing vm0:", 2, "there is no nothing"),
        ("vm0:nothing .", 125, "vm0: there is no ./nothing"),
        ("tree vm0:/no/where", 125, "there is no directory /no"),
        ("tree back", 2, "VM:"),
        ("vm0:/etc/hosts /proc", 125, "cannot write /proc/hosts"),
    ):
        assert cause in two.sh(f"vclust cp {command}", status).err


def test_nc_carries_any_bytes_and_says_when_nothing_listens(two):
    two.sh("vclust run -w vm1 -- sh -c 'nc -l -p 7000 -e cat >/dev/null 2>&1 &'")
    data = os.urandom(2 << 20)
    assert two.sh("vclust nc --patient vm1 7000", feed=data).stdout == data
    assert "nothing listens on port 7000" in two.sh("vclust nc vm0 7000", 1).err
    assert "vclust run --pty" in two.sh("vclust ssh vm0", 2).err


def test_the_console_is_interactive_and_reset_reboots_one_vm(two):
    shell = "touch /mark; setsid sh </dev/ttyS0 >/dev/ttyS0 2>&1 &"
    two.sh(f"vclust run -- sh -c '{shell}'")
    with Terminal(two, "vclust console vm1") as terminal:
        terminal.expect("Ctrl-]")
        terminal.expect("#")
        terminal.type("echo $((6 * 7))$(hostname)\r")
        terminal.expect("42vm1")
        terminal.type("\x1d")
        assert terminal.status() == 0
    assert "42vm1" in two.sh("vclust console vm1 --log").out
    assert two.lines("vclust reset vm1; vclust run -- ls /mark", status=1) == ["vm0: /mark"]
