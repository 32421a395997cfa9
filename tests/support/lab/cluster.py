"""A real Slurm cluster in namespaces: a login node with the servers, and compute nodes."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from vclust.system.machine.topology import cgroup_of

from . import profiles, second_cluster
from .software import CACHE, CHECKOUT, INSTALLATION, unpack

USERS = {"root": 0, "alice": 61001, "bob": 61002}
LOGIN = "login"
GUIDE = CHECKOUT / "doc/admin/slurm-site.md"
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--mount", "--net", "--pid", "--uts", "--ipc")
_UNSHARE = ("unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc")
# Outside the namespaces, so that the cgroups and disks go even if the lab's owner is killed.
_THEN_REMOVE = """
trap '' INT HUP TERM
"$@"
for _ in $(seq 100); do
    [ -z "$CGROUPS" ] || find $CGROUPS -depth -type d -exec rmdir {} + 2>/dev/null
    [ -n "$(for group in $CGROUPS; do ls -d $group 2>/dev/null; done)" ] || break
    sleep 0.05
done
rm -rf "$DISKS"
"""
_SLURM = """\
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/opt/lab/state
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=/opt/lab/log/slurmctld
SlurmdLogFile=/opt/lab/log/slurmd-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/{tracker}
TaskPlugin={tasks}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=512
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
AuthInfo=cred_expire=5
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdPidFile=/run/slurmd.pid
{more}{nodes}
PartitionName=main Nodes=ALL Default=YES {partition}
PartitionName=debug Nodes=ALL MaxTime=30
"""
_CGROUPS = "CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\nConstrainCores=yes\n"
_ETCD = """
cd /opt/lab/tls
: >/opt/lab/log/etcd
{etcd} --data-dir /opt/lab/etcd --heartbeat-interval 10 --election-timeout 50 \\
    --listen-client-urls https://10.77.0.1:2379 --advertise-client-urls https://etcd:2379 \\
    --listen-metrics-urls http://127.0.0.1:2382 --enable-grpc-gateway=false \\
    --cert-file etcd.pem --key-file etcd.key </dev/null >>/opt/lab/log/etcd 2>&1 &
echo $! >/run/etcd.pid
for _ in $(seq 600); do grep -q 'serving client' /opt/lab/log/etcd && exit; sleep 0.05; done
cat /opt/lab/log/etcd >&2; exit 1
"""
_AWAIT_NODES = """
for _ in $(seq 600); do
    [ "$(sinfo -hN -p main -o %t | grep -c '^idle$')" != {count} ] || exit 0; sleep 0.05
done
sinfo >&2; tail /opt/lab/log/slurm* >&2; exit 1
"""


class LabError(Exception):
    pass


def guide_commands():
    """The admin guide's steps. The installation is made beforehand, where there is a network."""
    steps = GUIDE.read_text().partition("\n## Steps")[2].partition("\n## ")[0]
    lines = "".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL)).splitlines()
    return [line.strip() for line in lines if re.match(r"\s*(ln|install|vclust admin) ", line)]


class Lab:
    """`admin_options` are added to the guide's `vclust admin init`. `profile` names settings."""

    packages = ""  # a directory of unpacked ones, which the lab's hosts have as if installed

    def __init__(self, nodes=("a", "b", "c"), plugin=True, admin_options="", profile=()):
        self.nodes, self.hosts = list(nodes), [LOGIN, *nodes]
        self.settings = profiles.chosen(profile)
        self.slurm_dir = Path("/opt/lab/slurm" if "configless" in self.settings else "/etc/slurm")
        self._dynamic = self.nodes[:1] if "dynamic-node" in self.settings else []
        self._far = self.nodes[-1:] if "second-cluster" in self.settings else []
        if self._far:
            self.packages = unpack("accounting", second_cluster.PACKAGES)
        self._pids, self._holders = {}, []
        self._disks = tempfile.mkdtemp(prefix="vclust-lab-", dir="/var/tmp")  # each host's /var/tmp
        self._cgroups = self._make_cgroups()
        try:
            self._start_login()
            for number, node in enumerate(self.nodes, 2):
                self._start_node(node, f"10.77.{number >> 8}.{number & 255}")
            self._start_scheduler(plugin, admin_options)
        except BaseException:
            self.close()
            raise

    def close(self):
        for holder in self._holders:
            holder.stdin.close()
        for holder in self._holders:
            holder.wait()
            holder.stdout.close()

    def root_of(self, host=LOGIN):
        return Path(f"/proc/{self._pids[host]}/root")

    def init_of(self, host):
        return psutil.Process(self._pids[host])

    def command(self, user, argv, host=LOGIN, variables=()):
        """The argument list that runs `argv` there, as that user, in their home."""
        uid, home = USERS[user], f"/home/{user}"
        env = {"HOME": home, "USER": user, "LOGNAME": user, "SHELL": "/bin/bash", "PATH": _PATH}
        env |= {"LANG": "C.UTF-8", **dict(variables)}
        return [
            *self._enter(host),
            *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
            *("env", "-i", "-C", home, *map("=".join, env.items()), *argv),
        ]

    def as_root(self, script, host=LOGIN):
        argv = self.command("root", ["sh", "-ec", script], host)
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True
        )
        if done.returncode:
            raise LabError(f"on {host}: {script.strip()}\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def start_etcd(self):
        etcd = shutil.which(os.environ.get("VCLUST_ETCD", "etcd"))
        self.as_root(_ETCD.format(etcd=shlex.quote(etcd)))

    def put(self, path, text, mode=0o644):
        """Write a file of root's, on the login node or where all hosts see it."""
        (file := self.root_of() / str(path).lstrip("/")).write_text(text)
        file.chmod(mode)

    def copy_in(self, path, user):
        """Copy a file or a directory of this machine's into a user's home."""
        home = self.root_of() / "home" / user
        subprocess.run(["cp", "-R", "--preserve=mode,timestamps", path.resolve(), home], check=True)
        self.as_root(f"chown -hR {user}: /home/{user}")

    def read(self, path):
        return (self.root_of() / str(path).lstrip("/")).read_text()

    def wire(self, node, bridge, card, address):
        """Give a node a card on one of the login node's bridges."""
        pid = self._pids[node]
        for host, commands in (
            (LOGIN, f"link add {bridge}{pid} master {bridge} up type veth peer {card} netns {pid}"),
            (node, f"address add {address}/16 dev {card}\nlink set {card} up"),
        ):
            argv = ["nsenter", f"--target={self._pids[host]}", "--net", "ip", "-batch", "-"]
            subprocess.run(argv, input=commands, text=True, env={"PATH": _PATH}, check=True)

    def node_line(self, node):
        return f"NodeName={node} NodeHostname=host-{node} {self._node_shape()}"

    def start_slurmd(self, node):
        options = f"-Z --conf '{self._node_shape()}'" if node in self._dynamic else ""
        if node in self._far:
            options = f"-f {second_cluster.CONFIGURATION}"
        self.as_root(f"slurmd -N {node} {options}", node)

    def await_nodes(self):
        self.as_root(_AWAIT_NODES.format(count=len(self.nodes) - len(self._far)))

    def _node_shape(self):
        return " ".join(["CPUs=8 RealMemory=8192", *(it.node for it in self.settings.values())])

    def _start_scheduler(self, plugin, admin_options):
        self._configure_slurm()
        for setting in self.settings.values():
            setting.prepare(self)
        self.as_root(f"slurmctld -f {self.slurm_dir}/slurm.conf")
        commands = guide_commands()
        if plugin:
            self.start_etcd()
            commands[-1] += f" --etcd-is-patched {admin_options}"
        said = self.as_root("cd /opt/lab/tls\n" + "\n".join(commands if plugin else commands[:1]))
        if plugin and "configless" in self.settings:  # as `admin init` tells the admin to
            self.put(self.slurm_dir / "plugstack.conf", re.search("optional .*", said)[0] + "\n")
            self.as_root("scontrol reconfigure")
        for node in self.nodes:
            self.start_slurmd(node)
        self.await_nodes()
        for setting in self.settings.values():
            setting.finish(self)

    def _enter(self, host):
        return ["nsenter", f"--target={self._pids[host]}", *_NAMESPACES]

    def _make_cgroups(self):
        """With cgroup v1, each node gets a cpuset and a freezer beneath this process's own."""
        homes = [cgroup_of("self", controller) for controller in ("cpuset", "freezer")]
        if not all(homes):
            return []
        cgroups = [Path(*home, f"vclust-lab-{os.urandom(4).hex()}") for home in homes]
        for path in (*cgroups, *(top / node for top in cgroups for node in self.nodes)):
            path.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (path / name).exists():
                    (path / name).write_text((path.parent / name).read_text())
        return cgroups

    def _hold(self, host, argv):
        env = {"PATH": _PATH, "CGROUPS": " ".join(map(str, self._cgroups)), "DISKS": self._disks}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = subprocess.Popen(argv, env=env, cwd="/", start_new_session=True, **pipes)
        self._holders.append(holder)
        if holder.stdout.readline() != b"ready\n":
            raise LabError(f"{host} did not start.")
        family = psutil.Process(holder.pid).children(recursive=True)
        (unshare,) = (process for process in family if process.name() == "unshare")
        self._pids[host] = unshare.children()[0].pid

    def _start_login(self):
        script = [*_UNSHARE, "sh", Path(__file__).with_name("login.sh"), INSTALLATION, CACHE]
        script.append(self.packages)
        self._hold(LOGIN, ["sh", "-c", _THEN_REMOVE, "sh", "env", "--default-signal", *script])

    def _start_node(self, node, address):
        cgroups = [top / node for top in self._cgroups]
        script = [*_UNSHARE, "sh", "/opt/lab/node.sh", f"host-{node}", *cgroups]
        self._hold(node, [*self._enter(LOGIN), *script])
        self.wire(node, "lan", "eth0", address)
        status = Path(f"/proc/{self._pids[node]}/status").read_text()
        self.put(f"/opt/lab/pids/{node}", re.search(r"NSpid:.*\s(\d+)\s1$", status, re.M)[1])
        with (self.root_of() / "etc/hosts").open("a") as hosts:
            hosts.write(f"{address} host-{node}\n")

    def _configure_slurm(self):
        settings = self.settings.values()
        values = {
            "nodes": "\n".join(
                self.node_line(it) for it in self.nodes if it not in self._dynamic + self._far
            ),
            "more": profiles.slurm_lines(settings),
            "partition": " ".join(setting.partition for setting in settings),
            "tracker": "cgroup" if self._cgroups else "linuxproc",
            "tasks": "task/affinity,task/cgroup" if self._cgroups else "task/affinity",
        }
        if "configless" in self.settings:
            self.as_root(f"mv /etc/slurm {self.slurm_dir}; : >{self.slurm_dir}/plugstack.conf")
        if self._cgroups:
            self.put(self.slurm_dir / "cgroup.conf", _CGROUPS)
        self.put(self.slurm_dir / "slurm.conf", _SLURM.format(**values))
