"""Network faults across hosts, and their refusal on a site's kernel network."""

import signal

import pytest

from tests.integration.faults.test_network import PRELUDE
from tests.support.user import eventually

pytestmark = pytest.mark.slow

ACROSS = """
assert round_trip("vm0", "vm1")
with net.partition("vm0", "vm1"):
    assert is_cut("vm0", "vm1") and echoes("vm1") == 1
with net.delay("vm1", "300ms"), net.rate("vm0", "1mbit"), net.capture("across.pcap"):
    assert round_trip("vm0", "vm1") >= 300
"""


def test_faults_captures_and_top_span_hosts(either):
    lab = either
    job = lab.out("vclust alloc -d -N2 tiny:2")
    lab.python(PRELUDE + ACROSS)
    assert lab.out("tshark -n -r across.pcap -Y icmp -T fields -e icmp.type").split() == ["8", "0"]
    measured = lab.json("vclust top --json --interval 0.1")
    assert len({it["host"] for it in measured if it["net_sent_bytes"]}) == 2
    lab.sh(f"vclust cancel {job}")


def test_a_kernel_network_refuses_faults_and_names_a_set_that_takes_them(site):
    advice = "kernel network. Start the job with `--resource-set default`."
    job = site.out("vclust alloc -d -N2 --resource-set vxlan tiny:2")
    for words in ("partition vm0 vm1", "capture refused.pcap"):
        assert site.sh(f"vclust net {words}", 2).stderr.count(advice) == 1
    assert not (site.home / "refused.pcap").exists()
    shown = site.sh("vclust net heal && vclust net show --json")
    assert (shown.stdout, shown.stderr) == ("[]", "")
    site.sh(
        "vclust run -w vm0 -- sh -c 'ping -c1 -W20 vm1 && ! ping -c1 -W1 -s50000 10.200.255.255'"
    )
    sender, _ = site.json("vclust top --json --interval 0.1")
    assert sender["net_sent_bytes"] > 50_000 > sender["net_received_bytes"] > 0
    site.sh(f"vclust cancel {job}")

    site.out("vclust alloc -d -N2 --resource-set default tiny:2")
    site.sh("vclust net partition vm0 vm1 && vclust ckpt with-faults")
    assert advice in site.sh("vclust alloc -r with-faults --resource-set vxlan -- true", 125).stderr
    site.sh("rm -r with-faults")


def test_a_change_that_a_stopped_host_has_not_confirmed_is_shown_and_seen_through(site):
    job = site.out("vclust alloc -d -N2 tiny:2")
    (agent,) = site.processes(site.job(job)["vms"][1]["host"], "-m vclust.node", "remote")[-1:]
    agent.suspend()
    try:
        client = site.start("exec vclust net partition vm0 vm1")
        eventually(lambda: "has not confirmed" in site.sh("vclust net show").stderr)
        site.client("net", "partition").send_signal(signal.SIGINT)
        site.finish(client, None)
    finally:
        agent.resume()
    eventually(lambda: not site.sh("vclust net show").stderr)
    site.python(PRELUDE + "assert is_cut('vm0', 'vm1') and echoes('vm1') == 0")
    site.sh(f"vclust cancel {job}")
