"""A Slurm site's defaults, its filter, what root takes from etcd, and sites unlike the lab's."""

import json
import shlex
import uuid
from pathlib import Path

import pytest

from tests.support.lab.cluster import guide_commands
from tests.support.lab.driver import AS_ETCD_ADMIN
from tests.support.lab.fixtures import checked, started
from tests.support.user import eventually

from .test_plugin import HELPER, PLUGIN, VXLAN, replaced, request

NETWORKS = "/vclust/global/networks/"
PATIENT = "--boot-timeout 130"
STRANGER = "02:00:00:00:99:99"
SEND = """
import socket
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    sender.bind(("", {port}))
    frame = bytes.fromhex("ff" * 6 + {source!r}.replace(":", "") + "88b5") + bytes(50)
    sender.sendto(b"\\x08\\0\\0\\0" + bytes.fromhex({id!r}) + b"\\0" + frame, ("10.77.0.2", 4789))
"""
ALARM = """
from vclust.keystore.operations import rpc
status = client.connection.call(rpc.MaintenanceStub, "Status", rpc.StatusRequest())
request = rpc.AlarmRequest(action={!r}, memberID=status.header.member_id, alarm="NOSPACE")
client.connection.call(rpc.MaintenanceStub, "Alarm", request)
"""


def in_etcd(lab, operation):
    code = f"from vclust.keystore.operations import put, delete\nclient.transact([{operation}])"
    lab.python(AS_ETCD_ADMIN + code, user="root")


def forge(lab, key, **fields):
    in_etcd(lab, f"put({key!r}, {json.dumps({'format': 1} | fields).encode()!r})")


def hold_network(lab, hosts, counts):
    """Start a step that has the VXLAN network and no VM. It lasts as long as its stdin."""
    step = lab.start(f"srun -w {hosts} --vm={request(counts=counts)} sh -c 'echo up; cat'")
    assert [step.stdout.readline() for _ in hosts.split(",")] == ["up\n"] * len(hosts.split(","))
    return step


def static_ports(lab, host):
    """The bridge's port for each guest's address, both by their last letters."""
    entries = json.loads(lab.as_root("bridge -json fdb show", host))
    return {it["mac"][-2:]: it["ifname"][8:] for it in entries if it["state"] == "static"}


def test_the_default_set_makes_no_device(site):
    default = request(counts="1,1", resource_set="")
    assert site.out(f"srun -N2 --vm={default} sh -c 'grep -c vc /proc/net/dev; true'") == "0\n0"


def test_only_root_on_a_clusters_hosts_can_send_into_its_vxlan_and_nothing_is_learnt(site):
    step = hold_network(site, "a,b", "1,2")
    (tunnel,) = (name for name in site.devices("a") if name.endswith("x"))

    def send(host, user, port):
        site.python(SEND.format(port=port, source=STRANGER, id=tunnel[2:8]), host=host, user=user)

    def received():
        (link,) = json.loads(site.as_root(f"ip -json -stats link show {tunnel}", "a"))
        return link["stats64"]["rx"]["bytes"]

    send("b", "root", 600)
    one_frame = eventually(received)
    for sender in (("a", "bob", 0), ("b", "bob", 0), ("c", "root", 600), ("b", "root", 600)):
        send(*sender)
    assert eventually(lambda: received() > one_frame and received()) == 2 * one_frame
    assert STRANGER not in site.as_root("bridge fdb show", "a")
    assert static_ports(site, "a") == {"01": "t0", "02": "x", "03": "x"}
    site.finish(step)
    assert eventually(lambda: site.as_root("nft list tables", "a") == "")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_hosts_make_one_vxlan_and_release_it():
    hosts = [f"n{number}" for number in range(100)]
    with started(hosts) as lab, checked(lab):
        step = hold_network(lab, ",".join(hosts), "1(x100)")
        assert len(static_ports(lab, hosts[-1])) == 100
        lab.finish(step)
        eventually(lambda: not lab.out("squeue -h"), 300)


@pytest.mark.slow
def test_a_network_that_cannot_be_filtered_is_not_made_and_doctor_says_why(site):
    ports = "echo {} >/proc/sys/net/ipv4/ip_unprivileged_port_start"
    for spoil, mend, cause in (
        ("mount --bind /dev/null /usr/sbin/nft", "umount /usr/sbin/nft", "nft"),
        (ports.format(80), ports.format(1024), "ip_unprivileged_port_start"),
        ("ip link add other type vxlan id 5 dstport 4789", "ip link delete other", "other uses"),
    ):
        site.as_root(spoil, "b")
        try:
            error = site.sh(f"vclust alloc -w a,b {VXLAN} tiny:2 -- true", 125).stderr
            site.await_nodes()
            found = site.json("vclust doctor --json --nodes b", status=None)
        finally:
            site.as_root(mend, "b")
        assert "set-up failed on b, at the stage network" in error
        assert cause in error
        (fault,) = (it for it in found if it["check"] == "vxlan")
        assert cause in fault["detail"] + fault["fix"]


@pytest.mark.slow
def test_a_site_whose_default_is_vxlan_keeps_it_and_is_told(site):
    resources = "/etc/vclust/resources.yaml"
    with replaced(site, "login", resources, "default: {networks: [private], default: true}"):
        told, rest = site.as_root("vclust admin init").split("\n")
        (found,) = (it for it in site.json("vclust doctor --json") if it["check"] == "network")
    assert rest == "nothing to change"
    assert "needs nftables" in told
    assert told.endswith(found["fix"])


@pytest.mark.parametrize(
    "address",
    [pytest.param("10.77.0.4", marks=pytest.mark.slow), "10.77.0.4\nlink set dev eth0 hairpin on"],
)
def test_root_makes_no_device_from_a_record_that_it_has_not_written(site, address):
    cluster = str(uuid.uuid4())
    key = f"{NETWORKS}members/99999.0%40lab.{cluster}/host-b"
    forge(site, key, index=1, links=[[address, 1450]], seal="0" * 64)
    create = f"echo {request(cluster=cluster, counts='1,1')} | {HELPER} step-create 99999.0 0 0 2"
    said, devices = site.sh(create, 125, user="root", host="a").stdout, site.devices("a")
    in_etcd(site, f"delete({key!r})")
    site.as_root(f"{HELPER} step-delete 99999.0", "a")
    assert "root did not write" in said
    assert devices == set()


@pytest.mark.slow
def test_a_forged_arrival_opens_no_path_and_releases_no_living_job(site):
    jobs = [site.out(f"vclust alloc -d -w {host} host") for host in "ab"]
    site.as_root("mkfifo /run/trap", "a")  # whoever opens it waits for ever
    for job in jobs:
        fields = json.loads(site.keys()[f"/vclust/global/jobs/{job}@lab"][0])
        forged = fields | {"host": "host-a"}
        forge(site, f"/vclust/global/steps/host-a/{job}", marker="/run/trap", job=forged)
    site.sh("vclust alloc -w a host -- true", user="bob")
    assert {f"/vclust/global/jobs/{job}@lab" for job in jobs} <= set(site.keys())
    site.sh(f"vclust cancel {jobs[0]}; vclust cancel {jobs[1]}")
    site.as_root("rm /run/trap", "a")


@pytest.mark.slow
def test_a_job_has_an_etcd_and_a_network_of_its_own_while_the_sites_etcd_is_full(site):
    site.python(AS_ETCD_ADMIN + ALARM.format("ACTIVATE"), user="root")
    try:
        done = site.sh(f"vclust alloc -d -N2 {PATIENT} {VXLAN} tiny:2")
        assert "the site's etcd is full, so this job has an etcd of its own" in done.stderr
        site.sh("vclust run -w vm0 -- ping -c1 -W20 vm1")
        assert site.out("vclust key put a b >/dev/null; vclust key get a") == "b"
        assert site.job(done.stdout)["state"] == "running"
        site.sh(f"vclust cancel {done.stdout}")
        site.sh("vclust batch -W -N2 host:2 -- sh -c 'exit 3'", 3, user="bob")
        site.await_nodes()
    finally:
        site.python(AS_ETCD_ADMIN + ALARM.format("DEACTIVATE"), user="root")
    assert "full" not in site.sh("vclust alloc -N3 host:3 -- true").stderr


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [False, True])
def test_names_that_only_nss_knows_resolve(plugin):
    options = "--etcd-auth-type munge --munge-brokers etcd"
    with started(["a", "b"], plugin=plugin, admin_options=options) as lab, checked(lab):
        source = Path(__file__).with_name("nss_lab.c").read_text()
        lab.as_root(f"""
            mkdir /opt/lab/nss; cd /opt/lab/nss; cp /etc/hosts .
            printf %s {shlex.quote(source)} | cc -xc -shared -fPIC -o libnss_lab.so.2 -
            pwd >/etc/ld.so.conf.d/lab.conf
            unshare -m sh -c 'mount -t tmpfs none /var/cache/ldconfig; ldconfig -X'
            sed -i 's/^hosts:.*/hosts: files lab/' /etc/nsswitch.conf
            echo 127.0.0.1 localhost >/etc/hosts""")
        if plugin:
            lab.start("/opt/vclust/bin/vclust-broker", user="root").stderr.readline()
        job = lab.out(f"vclust alloc -d -N2 {PATIENT} {VXLAN if plugin else ''} tiny:2")
        lab.sh("vclust run -w vm0 -- ping -c1 -W20 vm1")
        assert lab.out("vclust key put a b >/dev/null; vclust key get a", host="b") == "b"
        assert "showing only" not in lab.sh("vclust ps --all").stderr
        lab.sh(f"vclust cancel {job}")


@pytest.mark.slow
def test_at_a_configless_site_the_plugin_is_named_on_the_controller_and_nowhere_else():
    with started(["a"], plugin=False, profile=["configless"]) as lab:
        lab.start_etcd()
        files = f"find /etc/slurm {lab.slurm_dir} -type f -exec cksum {{}} + 2>/dev/null || true"
        before = lab.as_root(files)
        steps = "\n".join(guide_commands()[1:])
        said = lab.as_root(f"cd /opt/lab/tls; {steps} --etcd-is-patched")
        assert "On its controller, add this line to plugstack.conf" in said
        assert lab.as_root(files) == before
        (line,) = (line for line in said.splitlines() if line.startswith(f"    optional {PLUGIN}"))
        lab.as_root(f"echo {line} >>{lab.slurm_dir}/plugstack.conf; scontrol reconfigure")
        eventually(lambda: "vclust" in lab.as_root("cat /run/slurm/conf/plugstack.conf", "a"))
        assert lab.as_root("vclust admin init") == "nothing to change"
        assert lab.out("vclust alloc host -- vclust run -- hostname") == "host-a"


@pytest.mark.slow
def test_root_deals_ranks_in_slurms_own_order_of_hosts():
    with started(["a", "b"], profile=["dynamic-node"]) as lab, checked(lab):
        step = lab.start(
            f"srun -N2 --vm={request(counts='3,1')} sh -c 'echo $SLURM_JOB_NODELIST; cat'"
        )
        assert step.stdout.readline() == step.stdout.readline() == "b,a\n"
        assert static_ports(lab, "b") == {"01": "t0", "02": "t1", "03": "t2", "04": "x"}
        assert static_ports(lab, "a") == {"01": "x", "02": "x", "03": "x", "04": "t0"}
        (job,) = (text for key, (text, _) in lab.keys().items() if "/global/jobs/" in key)
        assert json.loads(job)["host"] == "host-b"
        lab.finish(step)
        ping = "vclust run -w vm0 -- ping -c1 -W20 vm2"
        lab.sh(f"vclust alloc -N2 {PATIENT} {VXLAN} tiny:3 -- {ping}")
