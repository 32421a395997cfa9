"""The places of a campaign: one machine, Slurm and Grid Engine, in several set-ups."""

import json
import os
import shlex
import shutil
from typing import NamedTuple

from tests.support import current_qemu
from tests.support.lab.cluster import LOGIN, USERS, guide_commands
from tests.support.lab.driver import AS_ETCD_ADMIN, LIST_KEYS, Driver, lasting
from tests.support.lab.grid import GridDriver
from tests.support.user import find


class Layout(NamedTuple):
    scheduler: str  # local, slurm or grid
    nodes: str
    is_site: bool = False
    has_virtiofs: bool = False  # with a QEMU that can save a mount in use. Else mounts use 9p
    has_debian: bool = False  # on its first node
    has_small_scratch: bool = False  # VMs' disks are in /tmp, which a fault can fill
    profile: tuple[str, ...] = ()


ARENAS = {
    "local": Layout("local", "a", has_small_scratch=True),
    "local-site": Layout("local", "a", is_site=True, has_virtiofs=True, has_debian=True),
    "slurm": Layout("slurm", "abc", has_virtiofs=True, has_small_scratch=True),
    "slurm-site": Layout("slurm", "abc", is_site=True),
    # Each job takes two whole nodes.
    "production": Layout("slurm", "abcdefgh", has_virtiofs=True, profile=("production",)),
    "grid": Layout("grid", "abc"),
}
PLAYERS = ("alice", "bob")
MEMBERS = (1, 2, 3)
CONFIGURATION = "grace-period: 1\netcd-idle-time: 2\nboot-timeout: 120\nnat: no\n"
# So few ids that jobs often draw the same.
_NETWORKS = "private: {type: ethernet, settings: {first-id: 1, last-id: 12}}"
_RESOURCES = "default: {networks: [private], default: true}"
_GRID = "{{type: drmaa, settings: {{parallel-environment: spread, launcher: {}}}}}"
_SERVERS = ",".join(f"etcd:200{member}" for member in MEMBERS)
_PEERS = ",".join(f"m{member}=http://127.0.0.1:300{member}" for member in MEMBERS)
_MEMBER = """
cd /opt/lab/tls
peer=http://127.0.0.1:300{n} log=/opt/lab/log/etcd{n}
: >$log
{etcd} --name m{n} --data-dir /opt/lab/etcd{n} --initial-cluster {peers} \\
    --listen-client-urls https://10.77.0.1:200{n} --advertise-client-urls https://etcd:200{n} \\
    --listen-peer-urls $peer --initial-advertise-peer-urls $peer --enable-grpc-gateway=false \\
    --cert-file etcd.pem --key-file etcd.key --bcrypt-cost 4 \\
    --auth-token jwt,pub-key=jwt.pub,priv-key=jwt.key,sign-method=ES256,ttl=10s \\
    </dev/null >>$log 2>&1 &
"""
_AWAIT_MEMBER = """
for _ in $(seq 1200); do grep -q 'serving client' /opt/lab/log/etcd{n} && exit; sleep 0.05; done
tail /opt/lab/log/etcd{n} >&2; exit 1
"""
_TOKEN_KEYS = """cd /opt/lab/tls
openssl ecparam -name prime256v1 -genkey -noout -out jwt.key
openssl ec -in jwt.key -pubout -out jwt.pub"""
# Local jobs' results, which expire by their dates, and where their ids begin.
_KEPT_KEYS = ("/vclust/global/ended/", "/vclust/global/ids/")
_TAKE_LOGS = """
for log in /opt/lab/log/slurm* /home/*/*/out $(find /home/*/.local -name vclust.log); do
    [ -s $log ] || continue
    echo "== $log"
    grep -Eiv 'pmix|affinity|state (save )?file|cons_tres' $log | tail -n 40
    : >$log
done"""
_OWN_KEYS = f"""
from vclust.batch.etcd_access import EtcdAccess
from vclust.config.settings import load_settings
client = EtcdAccess(load_settings()).connect()
{LIST_KEYS}
"""


def open_arena(name):
    return (GridArena if ARENAS[name].scheduler == "grid" else Arena)(name)


class Arena(Driver):
    """Users work on `desk`. A site's three etcd members are on the login node."""

    def __init__(self, name):
        self.name, self.layout = name, ARENAS[name]
        self.is_site, self.is_slurm = self.layout.is_site, self.layout.scheduler == "slurm"
        self.is_scheduled = self.layout.scheduler != "local"
        self.desk = LOGIN if self.is_scheduled else "a"
        self.given_ids = {}
        self.provided = set()  # what its jobs have needed so far
        self._start()
        try:
            self._furnish()
        except BaseException:
            self.close()
            raise

    def _start(self):
        layout = self.layout
        super().__init__(layout.nodes, self.is_site, f"--etcd-servers {_SERVERS}", layout.profile)

    def _furnish(self):
        settings = CONFIGURATION
        if self.layout.has_virtiofs:
            settings += f"qemu: {current_qemu.install_in(self)}\n"
        for host in self.nodes if self.layout.has_small_scratch else ():
            self.as_root("mount -t tmpfs scratch /var/tmp", host)  # now no better than /tmp
        self.own_mounts = {host: self.mounts(host) for host in self.hosts}
        for user in PLAYERS:
            script = "mkdir -p .config/vclust/templates.d; cat >.config/vclust/config.yaml"
            self.sh(script, feed=settings, user=user)
            if text := self._batch_settings(user):
                self.sh("cat >.config/vclust/batch.yaml", feed=text, user=user)
        if self.is_slurm and self.is_site:
            (self.root_of() / "etc/vclust/networks.yaml").write_text(_NETWORKS)
            (self.root_of() / "etc/vclust/resources.yaml").write_text(_RESOURCES)

    def _batch_settings(self, user):
        return "type: local" if self.name == "local" else ""  # this machine has salloc

    def home_of(self, user):
        return self.root_of() / "home" / user

    def cancel(self, job_id):
        self.as_root(f"scancel {job_id} || :")

    def command(self, user, argv, host=LOGIN, variables=()):
        """Without slurmd to do it, a command is put in its node's cgroups here."""
        entered = super().command(user, argv, host, variables)
        if self.is_scheduled or host == LOGIN:
            return entered
        join = "".join(f"echo $$ >{top / host}/cgroup.procs; " for top in self._cgroups)
        return ["sh", "-ec", join + 'exec "$@"', "sh", *entered]

    def start_etcd(self):
        self.as_root(_TOKEN_KEYS)
        self.start_members(MEMBERS)

    def start_members(self, members):
        etcd = shlex.quote(shutil.which(os.environ.get("VCLUST_ETCD", "etcd")))
        self.as_root("".join(_MEMBER.format(etcd=etcd, n=n, peers=_PEERS) for n in members))
        for member in members:
            self.as_root(_AWAIT_MEMBER.format(n=member))

    def as_etcd_admin(self, code):
        """`code` has a `client`."""
        code = f"{AS_ETCD_ADMIN}client.connection.timeout = 120\n{code}"
        return self.as_root(f"/opt/vclust/bin/python -c {shlex.quote(code)}")

    def job_cgroups(self):
        return [path for top in self._cgroups for path in find(top, "vclust-*")]

    def mounts(self, host):
        lines = (self.root_of(host).parent / "mountinfo").read_text().splitlines()
        places = (line.split()[4] for line in lines)
        # Slurm's own stay after a killed slurmstepd.
        return {place for place in places if not place.startswith("/run/job-tmp/")}

    def take_logs(self):
        """What Slurm and the launchers have said since the last call."""
        return self.as_root(_TAKE_LOGS)

    def may_have_queued(self, minutes):
        """Whether the scheduler has a job with that time limit."""
        limits = self.as_root("squeue -h -t pd,r -o %l || :") if self.is_slurm else ""
        return f"{minutes}:00" in limits.split()

    def lasting_keys(self):
        """Under a scheduler with no site, a job's etcd is among its files."""
        if self.is_site or self.is_scheduled:
            keys = super().lasting_keys()
        else:
            listings = (self.python(_OWN_KEYS, user=user, host=self.desk) for user in PLAYERS)
            keys = [key for listing in listings for key in lasting(json.loads(listing))]
        return [key for key in keys if not key.startswith(_KEPT_KEYS)]

    def _configure_slurm(self):
        """By default, a job that has ended during a cut holds its nodes for another 100 s."""
        super()._configure_slurm()
        with (self.root_of() / self.slurm_dir.relative_to("/") / "slurm.conf").open(
            "a"
        ) as settings:
            settings.write("SlurmdTimeout=90\n")

    def _start_scheduler(self, plugin, admin_options):
        if self.is_scheduled:
            return super()._start_scheduler(plugin, admin_options)
        link, *steps = guide_commands()
        self.as_root(link)
        if self.is_site:
            assert self._cgroups, "the helper's cpusets need cgroup v1 here"
            with (self.root_of() / "etc/shadow").open("a") as shadow:
                shadow.writelines(f"{user}:*:20000::::::\n" for user in USERS.keys() & PLAYERS)
            self.start_etcd()
            steps[-1] += f" --type local --etcd-is-patched {admin_options}"
            self.as_root("cd /opt/lab/tls\n" + "\n".join(steps))
        return None


class GridArena(Arena, GridDriver):
    """One user's jobs reach their other hosts through ssh, and the other's through qrsh."""

    def _start(self):
        GridDriver.__init__(self, self.layout.nodes)

    def _batch_settings(self, user):
        return _GRID.format("ssh" if user == "alice" else "qrsh")

    def cancel(self, job_id):
        self.as_root(f"qdel {job_id} || :")

    def may_have_queued(self, minutes):
        return bool(self.as_root("qstat -u '*' -s p || :"))
