"""The settings of production sites that a lab can turn on, singly or together."""

import re
import subprocess
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from . import second_cluster

SRUN_PORTS = "61001-61200"  # past the kernel's ephemeral ports
# Each host takes connections only on these. Loopback, and the answers to its own, are free.
_FIREWALL = f"""nft -f - <<END
table inet lab {{
    chain input {{
        type filter hook input priority 0
        iif lo accept
        tcp dport {{ 2379, 2381, 3306, 6817-6829, {SRUN_PORTS} }} accept
        tcp flags & (syn | ack) == syn drop
    }}
}}
END"""
# A test slows these down by writing a number of seconds into the file that they name.
_PAUSE = 'sleep "$(cat /opt/lab/{}-seconds 2>/dev/null || echo 0)"'
_ON_NODES = """for node in $(scontrol show hostnames "$1"); do
    nsenter --target "$(cat /opt/lab/pids/$node)" --mount --net --pid --uts --ipc \\
        env -i PATH=$PATH setsid sh -c "{}" </dev/null >>/opt/lab/log/power 2>&1
done"""
_DNS = """
echo 'nameserver 10.77.0.1' >/opt/lab/resolv.conf
rm -f /etc/resolv.conf; cp /opt/lab/resolv.conf /etc/resolv.conf
dnsmasq --conf-file=/dev/null --no-resolv --no-hosts --user=root --pid-file=/run/dnsmasq.pid \\
    --listen-address=10.77.0.1 --bind-interfaces --srv-host=_slurmctld._tcp,login,6817
"""


class Setting(NamedTuple):
    """One way in which a site differs from the plain lab."""

    summary: str
    slurm: str = ""  # words of slurm.conf. Values of one name are joined with commas
    node: str = ""  # more for each node's line
    partition: str = ""  # more for the default partition's line
    prepare: Callable = lambda lab: None  # once the hosts are up, before Slurm starts
    finish: Callable = lambda lab: None  # once Slurm runs
    since: tuple = ()  # the first release of Slurm that has it
    is_in_production: bool = True


def _programs(**scripts):
    def install(lab):
        for name, script in scripts.items():
            lab.put(f"/opt/lab/{name}", f"#!/bin/sh\nPATH=/usr/sbin:/usr/bin\n{script}\n", 0o755)

    return install


def _close_ports(lab):
    for host in lab.hosts:
        lab.as_root(_FIREWALL, host)


def _make_gpus(lab):
    lab.put(lab.slurm_dir / "gres.conf", "Name=gpu File=/run/gpu[0-3]\n")
    for node in lab.nodes:
        lab.as_root("for n in 0 1 2 3; do mknod /run/gpu$n c 60 $n; done", node)


def _make_private_tmp(lab):
    lab.put(lab.slurm_dir / "job_container.conf", "AutoBasePath=true\nBasePath=/run/job-tmp\n")


def _wire_fast_network(lab):
    lab.as_root("ip link add fast up type bridge")
    for number, node in enumerate(lab.nodes, 2):
        lab.wire(node, "fast", "ib0", f"10.78.0.{number}")


SETTINGS = {
    "exclusive": Setting(
        "the default partition gives whole nodes", partition="OverSubscribe=EXCLUSIVE"
    ),
    "threads": Setting(
        "two threads a core",
        "TaskPluginParam=None",  # slurmd cannot bind tasks to threads that the machine lacks
        "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2",
    ),
    "max-mem-per-cpu": Setting("at most 1000 MiB for each CPU", "MaxMemPerCPU=1000"),
    "dynamic-node": Setting(
        "the first node joins with `slurmd -Z`, so Slurm orders it last",
        "MaxNodeCount=128 TreeWidth=65533 SlurmctldParameters=cloud_reg_addrs",
    ),
    "private-data": Setting("users see neither nodes nor others' jobs", "PrivateData=jobs,nodes"),
    "stepmgr": Setting(
        "a job's first node manages its steps",
        "SlurmctldParameters=enable_stepmgr PrologFlags=Contain",
        since=(24, 5),
    ),
    "prolog": Setting(
        "a Prolog, as slow as /opt/lab/prolog-seconds says",
        "Prolog=/opt/lab/prolog BatchStartTimeout=600",
        prepare=_programs(prolog=_PAUSE.format("prolog-$SLURMD_NODENAME")),
    ),
    "task-epilog": Setting(
        "a TaskEpilog, as slow as /opt/lab/epilog-seconds says",
        "TaskEpilog=/opt/lab/epilog",
        prepare=_programs(epilog=_PAUSE.format("epilog")),
    ),
    "power-save": Setting(
        "nodes can be powered down, and boot in /opt/lab/boot-seconds",
        "SuspendProgram=/opt/lab/suspend ResumeProgram=/opt/lab/resume SuspendTime=86400 "
        "SuspendTimeout=1 ResumeTimeout=600 SlurmctldParameters=power_save_interval=1",
        prepare=_programs(
            suspend=_ON_NODES.format(r"kill \$(cat /run/slurmd.pid)"),
            resume=_PAUSE.format("boot") + "\n" + _ON_NODES.format("slurmd -b -N $node"),
        ),
    ),
    "private-tmp": Setting(
        "each job has a /tmp of its own",
        "JobContainerType=job_container/tmpfs PrologFlags=Contain",
        prepare=_make_private_tmp,
    ),
    "firewall": Setting(
        "hosts take connections only on Slurm's ports and etcd's",
        f"SrunPortRange={SRUN_PORTS}",
        prepare=_close_ports,
    ),
    "gpus": Setting("four made-up GPUs a node", "GresTypes=gpu", "Gres=gpu:4", prepare=_make_gpus),
    "fast-network": Setting("compute nodes have a second network, ib0", prepare=_wire_fast_network),
    "configless": Setting(
        "only the controller has Slurm's files, and DNS says where it is",
        "SlurmctldParameters=enable_configless",
        prepare=lambda lab: lab.as_root(_DNS),
    ),
    # These two need a database, and jobs could leave the nodes that the other settings are about.
    "second-cluster": Setting(
        "slurmdbd, and a cluster `far` that has the last node",
        second_cluster.ACCOUNTING,
        prepare=second_cluster.start,
        is_in_production=False,
    ),
    "federation": Setting(
        "the two clusters of second-cluster are a federation",
        finish=second_cluster.federate,
        is_in_production=False,
    ),
}


@cache
def slurm_release():
    said = subprocess.check_output(["dpkg-query", "-Wf", "${Version}", "slurmctld"], text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", said).groups()))


def chosen(names):
    """The settings with those names. `production` is all that can be on together.

    A test may give a `Setting` of its own in the place of a name.
    """
    own = {it.summary: it for it in names if isinstance(it, Setting)}
    names = {name for name in names if isinstance(name, str)}
    if unknown := names - {"production", *SETTINGS}:
        raise ValueError(f"there is no setting {min(unknown)!r}")
    if late := [name for name in names & SETTINGS.keys() if SETTINGS[name].since > slurm_release()]:
        raise ValueError(f"{late[0]} needs a later Slurm; see ./bootstrap debian13")
    if "federation" in names:
        names.add("second-cluster")
    return own | {
        name: setting
        for name, setting in SETTINGS.items()
        if name in names
        or ("production" in names and setting.is_in_production and setting.since <= slurm_release())
    }


def slurm_lines(settings):
    values = {}
    for word in " ".join(setting.slurm for setting in settings).split():
        name, _, value = word.partition("=")
        values.setdefault(name, {})[value] = None
    return "".join(f"{name}={','.join(each)}\n" for name, each in values.items())
