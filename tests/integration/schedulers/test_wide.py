"""The private network on more hosts than one level of its tree has."""

import re
from contextlib import contextmanager

import pytest

from tests.support.lab.fixtures import lab_with
from tests.support.user import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

WARM = "/opt/lab/disks/warm"  # all nodes share it, so that only one VM has to boot


@contextmanager
def tiny_on(count):
    """A lab of that many nodes, whose one job has a VM on each."""
    with lab_with(nodes=[f"n{it}" for it in range(count)]) as lab:
        introduce_nodes(lab)
        lab.as_root(f"chmod 711 $(dirname {WARM}); install -d -o alice -m 700 {WARM}")
        for node in lab.nodes:
            lab.sh(f"mkdir -pm700 /tmp/vclust-$UID && ln -s {WARM} /tmp/vclust-$UID", host=node)
        lab.write(".config/vclust/config.yaml", "nat: false\nboot-timeout: 600\n")
        patiently(lab, "vclust alloc tiny -- true")
        lab.await_nodes()
        job = patiently(lab, f"vclust alloc -d -N{count} tiny:{count}")
        yield lab, lab.json(f"cat {lab.job(job)['directory']}/endpoints.json")["hosts"]
        patiently(lab, f"vclust cancel {job}")


def introduce_nodes(lab):
    """All namespaces together can learn only 1,024 neighbours. Permanent ones do not count."""
    cards = [lab.json("ip -j address show eth0", host=node)[0] for node in lab.nodes]
    lines = (
        f"neighbour replace {it['addr_info'][0]['local']} lladdr {it['address']} dev eth0\n"
        for it in cards
    )
    lab.write("neighbours", "".join(lines))
    for node in lab.nodes:
        lab.as_root("ip -batch /home/alice/neighbours", node)


def patiently(lab, script):
    """All these hosts share a few cores."""
    process = lab.start(script)
    out, err = process.communicate("", 900)
    assert process.returncode == 0, out[-2000:] + err
    return out.strip()


def trunk_count(lab, hosts):
    """The connections that those hosts have taken at their trunk ports."""
    return sum(
        len(re.findall(rf":{it['trunk_port']:04X} \S+ 01 ", table.read_text()))
        for it in hosts
        for table in lab.root_of(it["host"]).parent.glob("net/tcp*")
    )


def test_all_pairs_of_48_hosts_reach_each_other():
    ranks = range(48)
    with tiny_on(len(ranks)) as (lab, hosts):
        assert trunk_count(lab, hosts) == len(ranks)
        pings = f"for n in $(seq 0 {ranks[-1]}); do ping -c1 -W120 vm$n | grep from; done"
        said = patiently(lab, f"vclust run -- sh -c '{pings}'")
        answered = re.findall(r"vm(\d+): .* from 10\.200\.0\.(\d+)", said)
        pairs = [(a, b) for a in ranks for b in ranks]
        assert sorted((int(a), int(b) - 1) for a, b in answered) == pairs
        assert trunk_count(lab, hosts) >= len(ranks) * (len(ranks) - 1) // 2
        assert "cannot reach" not in lab.out("vclust logs")


def test_broadcasts_and_moved_addresses_cross_the_tree_and_a_blocked_port_is_named():
    def run(vms, script, status=0):
        return lab.out(f"vclust run -w {vms} -- sh -c '{script}'", status=status)

    def has_all_chatter_arrived():
        vms = lab.json("vclust top --json")
        sent = [
            it["net_sent_bytes"] - old["net_sent_bytes"] for it, old in zip(vms, fresh, strict=True)
        ]
        return all(sent) and [it["net_received_bytes"] for it in vms] == [
            sum(sent) - own for own in sent
        ]

    def who_has(address):
        """The rank that vm2 reaches there."""
        entry = run("vm2", f"ping -c1 -W60 {address} >/dev/null && ip neigh show {address}")
        return int(re.search(r"lladdr \S+:(\w+) ", entry)[1], 16) - 1

    with tiny_on(11) as (lab, hosts):
        fresh = lab.json("vclust top --json")
        assert not any(it["net_received_bytes"] for it in fresh)
        run("vm[0-10]", "echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6")
        eventually(has_all_chatter_arrived, 120)
        assert trunk_count(lab, hosts) == len(hosts)

        for rank in (9, 10):
            run(
                f"vm{rank}", "ip address add 10.200.9.9/16 dev eth0; arping -Uc1 -I eth0 10.200.9.9"
            )
            eventually(lambda rank=rank: who_has("10.200.9.9") == rank)
            run(f"vm{rank}", "ip address del 10.200.9.9/16 dev eth0")

        lab.sh("vclust vm kill vm5")
        assert "No route to host" in run("vm3", "nc -w 60 vm5 1 2>&1", 1)
        run("vm9", "ip address add 10.200.0.6/16 dev eth0")  # vm5's, and unannounced
        assert who_has("10.200.0.6") == 9

        lab.sh("vclust net partition vm4 vm10")
        run("vm4", "arping -c1 -w2 -I eth0 vm10", 1)
        lab.sh("vclust net heal")
        run("vm4", "arping -f -w60 -I eth0 vm10")

        blocked = hosts[10]
        lab.as_root(f"ip rule add dport {blocked['trunk_port']} prohibit", hosts[7]["host"])
        run("vm7", "ping -c1 -W60 vm10")
        eventually(lambda: f"cannot reach {blocked['host']} " in lab.out("vclust logs"))
