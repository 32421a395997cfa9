"""`vclust net` and `cluster.net`, with real guests on one host."""

import re
import signal

import pytest

from tests.support.guests import offline

PRELUDE = """
import re, vclust
cluster = vclust.connect()
net = cluster.net

def ping(source, target, options="-c1 -W30"):
    return cluster.run(f"ping {options} {target}", source).stdout.decode()

def round_trip(source, target):
    return float(re.search(r"time=([0-9.]+)", ping(source, target))[1])

def is_cut(source, target):
    return "100% packet loss" in ping(source, target, "-c1 -W1")

def echoes(vm):
    names, counts = cluster.run("grep ^Icmp: /proc/net/snmp", vm).stdout.splitlines()
    return int(counts.split()[names.split().index(b"InEchos")])
"""
FAULTS = """
with net.partition("vm0", "vm1", one_way=True):
    assert any(is_cut("vm1", "vm0") and echoes("vm0") for _ in range(30))
    assert round_trip("vm0", "vm2")
with net.delay("vm0", "200ms", to="vm1") as outer:
    with net.delay("vm0", 0.4):
        assert round_trip("vm1", "vm0") >= 400
        assert [it.overridden_by for it in net.faults()] == [outer.id + 1, None]
    assert round_trip("vm0", "vm1") >= 200
with net.rate("vm0", "100kbit"):
    assert float(re.search(r"time=([0-9.]+)", ping("vm0", "vm1", "-c1 -W30 -s4000"))[1]) >= 320
assert net.faults() == []

with net.capture("losses.pcap", "vm2") as capture:
    for _ in range(2):
        with net.loss("vm0", "50%", seed=5):
            ping("vm0", "vm2", "-c20 -i0.01 -W1")
        ping("vm0", "vm2", "-c1 -W30 -s100")  # whose answer comes after all others
    round_trip("vm0", "vm1")
assert capture.frames > 40 and not capture.dropped
net.partition("vm0", "vm1")
outer.heal()
"""
REFUSALS = {
    "partition vm0": "at least two sides",
    "partition 'vm[0-1]' vm1": "vm1 cannot be on two sides",
    "partition vm0 vm3": "vm3: a host rank",
    "delay vm0 100": "not a time with a unit",
    "delay vm0 1ms --jitter 2ms": "more than the delay",
    "heal 99": "there is no fault 99",
}


def test_faults_hold_until_they_are_healed_and_captures_can_be_read(vms):
    job = vms.env["VCLUST_JOB_ID"] = offline(vms).detach("--backend local tiny:3,host")
    vms.python(PRELUDE + FAULTS)
    fields = "-T fields -e icmp.type -e icmp.seq"
    pings = vms.sh(f"tshark -n -r losses.pcap -Y 'icmp && frame.len == 98' {fields}").out
    requests, replies = (re.findall(rf"(?m)^{kind}\t(\d+)", pings) for kind in (8, 0))
    assert requests == [str(number) for number in range(20)] * 2
    assert 0 < len(replies) < 40 and replies == replies[: len(replies) // 2] * 2
    assert (vms.home / "losses.pcap").stat().st_mode & 0o777 == 0o600

    (cut,) = vms.json("vclust net show --json")
    assert cut["sides"] == [["vm0"], ["vm1"]]
    assert "from vm1, seed " in vms.sh("vclust net loss vm1 1%").err
    assert vms.sh(f"vclust net heal {cut['id']}; vclust net show").out.count("\n") == 2
    assert f"healed network fault {cut['id']}: partition vm0 | vm1" in vms.sh("vclust logs").out
    for words, error in REFUSALS.items():
        assert error in vms.sh(f"vclust net {words}", 2).err
    completing = "_VCLUST_COMPLETE=bash_complete COMP_WORDS='vclust net loss vm0,t' COMP_CWORD=3"
    assert vms.sh(f"{completing} vclust").out == "plain,vm0,tiny\n"

    vms.write("notes", "mine")
    assert "is no capture" in vms.sh("vclust net capture notes", 2).err
    assert (vms.home / "notes").read_text() == "mine"
    capture = vms.start("exec vclust net capture - >all.pcap")
    assert b"capturing" in capture.stderr.readline()
    vms.sh("vclust net heal && vclust run -w vm0 -- ping -c1 -W30 vm1")
    capture.send_signal(signal.SIGINT)
    assert capture.wait(60) == 0
    assert vms.lines("tshark -n -r all.pcap -Y icmp -T fields -e icmp.type") == ["0", "8"]
    vms.sh(f"vclust cancel {job}")


@pytest.mark.slow
def test_faults_outlast_a_checkpoint_and_neither_they_nor_a_capture_mind_the_jobs_end(vms):
    vms.env["VCLUST_JOB_ID"] = offline(vms).detach("--backend local tiny:2")
    ending = """
with net.partition("vm0", "vm1"), net.capture("to-the-end.pcap"):
    cluster.copy_to("note", "/tmp/note")
    assert is_cut("vm0", "vm1")
    cluster.checkpoint("saved")
"""
    vms.write("note", "")
    vms.python(PRELUDE + ending)
    assert vms.sh("tshark -n -r to-the-end.pcap -Y arp").out
    job = vms.env["VCLUST_JOB_ID"] = vms.detach("--backend local -r saved")
    vms.python(PRELUDE + "assert is_cut('vm0', 'vm1'); net.heal(); round_trip('vm0', 'vm1')")
    vms.sh(f"vclust cancel {job}")
