"""Networks across hosts: the kernel's at a site, and in user space without one."""

import re

import pytest

from tests.support.user import TWO_CPUS

NETWORKS = """
private: {type: ethernet, settings: {first-id: 7, last-id: 8}}
storage: {type: ethernet, settings: {interface: eth0, mtu: 1200, first-id: 9, last-id: 9}}
"""
RESOURCES = "default: {networks: [private], default: true}\nboth: {networks: [private, storage]}\n"


def in_vm(lab, job, rank, script, user="alice", **options):
    return lab.out(f"vclust run -j {job} -w vm{rank} -- sh -c '{script}'", user=user, **options)


@pytest.mark.parametrize(
    ("either", "count"),
    [("site", 2), *(pytest.param(it, 3, marks=pytest.mark.slow) for it in ("plain", "site"))],
    indirect=["either"],
)
def test_full_packets_cross_hosts_and_two_users_clusters_stay_apart(either, count):
    lab, hosts = either, either.nodes[:count]
    size = f"-N{count} -w {','.join(hosts)} {TWO_CPUS} -m cyclic --ntasks-per-node=1 tiny:{count}"
    if lab.has_plugin:
        size = f"--resource-set vxlan {size}"
    starts = [lab.start(f"vclust alloc -d {size}", user) for user in ("alice", "bob")]
    mine, theirs = (lab.finish(start).stdout for start in starts)
    mtu = int(in_vm(lab, mine, 0, "cat /sys/class/net/eth0/mtu"))
    assert mtu == (1450 if lab.has_plugin else 1500)
    offloads = in_vm(lab, mine, 0, "cut -c1,12 /sys/class/net/eth0/device/features")
    assert offloads == ("11" if lab.has_plugin else "00")  # of checksums, and TCP's segmentation
    fragments = 'grep ^Ip: /proc/net/snmp | tail -1 | cut -d" " -f20'
    ping = f"ping -c1 -W20 -s {mtu - 28} vm$n >/dev/null"
    pings = f"for n in $(seq 0 {count - 1}); do {ping} || exit; done"
    assert (
        re.findall(r": (\d+)", lab.out(f"vclust run -j {mine} -- sh -c '{pings}; {fragments}'"))
        == ["0"] * count
    )
    # Only bob's vm1 has this address, and both users' vm0 have a route to it.
    in_vm(lab, theirs, 1, "ip address add 10.200.9.9/16 dev eth0", "bob")
    in_vm(lab, theirs, 0, "ping -c1 -W20 10.200.9.9", "bob")
    in_vm(lab, mine, 0, "ping -c1 -W1 10.200.9.9", status=1)
    in_vm(lab, mine, 1, "ping -c1 -W1 10.200.9.9", status=1)
    in_vm(lab, mine, 0, "ip route add default dev eth0; ping -c1 -W1 10.77.0.2", status=1)
    for user in ("alice", "bob"):
        assert all(len(lab.processes(host, "qemu-system", users=[user])) == 1 for host in hosts)
    assert len(lab.devices(lab.nodes[0])) == 8 * lab.has_plugin
    lab.sh(f"vclust cancel {mine}")
    lab.sh(f"vclust cancel {theirs}", user="bob")


@pytest.mark.slow
def test_a_set_gives_a_card_for_each_network_and_no_id_is_held_twice(site):
    site.as_root("cp -a /etc/vclust /run/before")
    (site.root_of() / "etc/vclust/networks.yaml").write_text(NETWORKS)
    (site.root_of() / "etc/vclust/resources.yaml").write_text(RESOURCES)
    try:
        assert "Did you mean 'both'" in site.sh("vclust alloc --resource-set bth tiny", 2).stderr
        job = site.out("vclust alloc -d -N2 --resource-set both tiny:2")
        script = "ping -c1 -W20 -s 1172 10.201.0.2 >/dev/null && cat /sys/class/net/eth?/mtu"
        assert in_vm(site, job, 0, script).split() == ["1450", "1200"]
        error = site.sh(
            "vclust alloc -w c --resource-set both tiny -- true", 125, user="bob"
        ).stderr
        assert "all network ids from 9 to 9 are in use" in error
        site.sh(f"vclust cancel {job}")
    finally:
        site.as_root("cp -a /run/before/. /etc/vclust; rm -r /run/before")
