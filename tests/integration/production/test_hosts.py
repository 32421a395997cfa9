"""Firewalls, second networks, a private /tmp, slow hosts, and what `doctor` says of them."""

import re
from contextlib import contextmanager

import pytest

from tests.support.lab.fixtures import CONFIGURATION, lab_with
from tests.support.lab.profiles import SRUN_PORTS, Setting
from tests.support.user import eventually


@contextmanager
def configured(lab, text):
    lab.write(".config/vclust/config.yaml", CONFIGURATION + text)
    try:
        yield
    finally:
        lab.write(".config/vclust/config.yaml", CONFIGURATION)


def faults(lab, options, status):
    found = lab.json(f"vclust doctor --json --nodes {options}", status=status)
    return {(it["check"], it["status"]): it for it in found if it["status"] != "ok"}


def test_vms_on_two_hosts_work_behind_a_firewall_and_use_the_chosen_network(production):
    def received():
        return int(production.as_root("grep ib0 /proc/net/dev", "b").split()[1])

    before = received()
    ping = " && ".join(["vclust run -w vm0 -- ping -c1 -s 50000 -W20 vm1"] * 3)
    keys = "srun -N1 -n1 -w c vclust key put from c && vclust key get from"
    with configured(production, "interface: ib*\nboot-timeout: 120\n"):
        said = production.out(f"vclust alloc -w b,c tiny:2 -- sh -c '{ping} && {keys}'")
    assert said.endswith("\nc")
    assert received() - before > 150_000


def test_an_interface_that_a_host_lacks_is_named_with_those_that_it_has(production):
    with configured(production, "interface: hsn0\n"):
        error = production.sh("vclust alloc -N2 tiny:2 -- true", 125).stderr
    assert "no interface 'hsn0'" in error
    assert "eth0, ib0" in error


@pytest.mark.slow
def test_doctor_passes_the_site_and_names_what_would_stop_a_job(production):
    found = faults(production, "", 0)
    if old_emulator := found.pop(("qemu", "warning"), None):
        assert "in one thread" in old_emulator["detail"]
    if lacks := found.pop(("programs", "warning"), None):  # Debian 12's is the one in C
        assert re.fullmatch(r"missing, too old or broken: virtiofsd \([^)]*\)", lacks["detail"])
    assert found.keys() <= {("kvm", "warning"), ("scratch", "warning")}
    with configured(production, "port-range: 40000-40100\ninterface: hsn0\n"):
        found = faults(production, "b", 1)
    assert "port-range" in found["ports", "failure"]["fix"]
    assert "ib0" in found["interface", "failure"]["fix"]


def test_a_range_of_ports_that_is_used_up_is_named(production):
    first = int(SRUN_PORTS.partition("-")[0])
    with configured(production, f"port-range: {first + 198}-{first + 199}\n"):
        assert "is taken. Widen `port-range`" in production.sh("vclust alloc -d host", 125).stderr


@pytest.mark.parametrize("is_on_its_node", [False, True])
def test_cancel_reaches_a_job_that_has_a_private_tmp(production, is_on_its_node):
    """A cancel that does not reach the launcher ends in scancel, which ends the ranks first."""
    script = "trap 'vclust run -- echo saved; exit' TERM; touch up; sleep 100 & wait"
    production.write("saving.sh", script)
    with configured(production, ""):
        production.write(".config/vclust/config.yaml", "grace-period: 20\n")
        job = production.out("rm -f up; vclust batch -w b -E saving.sh -o out host")
        eventually((production.home / "up").exists, 60)
        production.sh(f"timeout 100 vclust cancel {job}", host="b" if is_on_its_node else "login")
    assert "saved" in production.out("cat out")
    assert not list(production.root_of("b").glob("tmp/vclust-*/clusters/*"))


def test_a_site_that_only_dns_knows_is_not_taken_for_a_workstation(production):
    assert production.out("ls /etc/slurm /run/slurm 2>&1 | grep -c 'No such'", status=None) == "2"
    assert production.out("vclust run --new host -- hostname").startswith("host-")
    production.as_root(
        "cp /etc/resolv.conf /run/resolv; echo nameserver 127.0.0.1 >/etc/resolv.conf"
    )
    try:
        error = production.sh("VCLUST_LOCAL_DIR=/tmp/new vclust alloc host -- true", 125).stderr
    finally:
        production.as_root("cat /run/resolv >/etc/resolv.conf")
    assert "--backend local" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "vclust alloc --wait-all-nodes=0 -w b,c {} -- vclust run -- true",
        "vclust batch -W -w b,c {} -- vclust run -- true",
        "salloc --wait-all-nodes=0 -w b,c sh -ec 'vclust alloc -d {}; vclust run -- true'",
    ],
)
def test_a_job_waits_for_nodes_that_are_powered_down(production, command):
    """With this boot timeout, a node agent may be silent for 50 s."""
    production.put("/opt/lab/boot-seconds", "60")
    production.as_root("scontrol update node=c state=power_down")
    eventually(lambda: "POWERED_DOWN" in production.as_root("scontrol show node c"), 90)
    production.sh(command.format("--boot-timeout 10 host:2"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "PrologFlags=Alloc PrologFlags=NoHold"])
def test_a_job_waits_for_a_long_prolog(flags):
    with lab_with("prolog", Setting("flags", flags)) as lab:
        lab.put("/opt/lab/prolog-b-seconds", "60")
        lab.sh("vclust alloc --boot-timeout 10 -w a,b host:2 -- vclust run -- true")


@pytest.mark.slow
def test_the_hosts_of_a_sites_network_wait_for_one_with_a_long_prolog():
    """The helper on a waits meanwhile to hear b's address."""
    with lab_with("prolog", plugin=True) as lab:
        lab.put("/opt/lab/prolog-b-seconds", "70")
        ping = "vclust run -w vm0 -- ping -c1 -W20 vm1"
        lab.sh(f"vclust alloc --boot-timeout 120 --resource-set vxlan -w a,b tiny:2 -- {ping}")


@pytest.mark.slow
def test_doctor_names_the_settings_of_slurm_that_stop_a_job():
    harsh = Setting("harsh", "VSizeFactor=110 KillWait=1 MaxMemPerNode=400 EnforcePartLimits=ALL")
    with lab_with(harsh) as lab:
        found = faults(lab, "a --mem=400", 1)
        lab.sh("vclust alloc --mem=400 host -- true", 125)
    assert "VSizeFactor=0" in found["site", "failure"]["fix"]
    assert "KillWait" in found["site", "warning"]["fix"]
    assert "refuse one VM" in found["request", "failure"]["detail"]
