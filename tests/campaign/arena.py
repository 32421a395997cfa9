"""The four places of a campaign: one machine or Slurm, each without and with a site."""

import json
import os
import shlex
import shutil

from tests.support.lab.cluster import LOGIN, USERS, guide_commands
from tests.support.lab.driver import AS_ETCD_ADMIN, LIST_KEYS, Driver, lasting
from tests.support.user import find

ARENAS = ("local", "local-site", "slurm", "slurm-site")
PLAYERS = ("alice", "bob")
MEMBERS = (1, 2, 3)
CONFIGURATION = "grace-period: 1\netcd-idle-time: 2\nboot-timeout: 120\n"
# So few ids that jobs often draw the same.
_NETWORKS = "private: {type: ethernet, settings: {first-id: 1, last-id: 12}}"
_RESOURCES = "default: {networks: [private], default: true}"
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
for log in /opt/lab/log/slurm* /home/*/*.out $(find /home/*/.local -name vclust.log); do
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


class Arena(Driver):
    """Users work on `desk`. A site's three etcd members are on the login node."""

    def __init__(self, name):
        self.name = name
        self.is_slurm, self.is_site = name.startswith("slurm"), name.endswith("site")
        self.desk = LOGIN if self.is_slurm else "a"
        self.given_ids = {}
        nodes = "abc" if self.is_slurm else "a"
        super().__init__(nodes, self.is_site, f"--etcd-servers {_SERVERS}")
        self.hosts = (LOGIN, *self.nodes)
        self.own_mounts = {host: self.mounts(host) for host in self.hosts}
        for user in PLAYERS:
            script = "mkdir -p .config/vclust; cat >.config/vclust/config.yaml"
            self.sh(script, feed=CONFIGURATION, user=user)
            if name == "local":  # this machine has salloc
                self.sh("echo type: local >.config/vclust/batch.yaml", user=user)
        if self.is_slurm and self.is_site:
            (self.root_of() / "etc/vclust/networks.yaml").write_text(_NETWORKS)
            (self.root_of() / "etc/vclust/resources.yaml").write_text(_RESOURCES)

    def command(self, user, argv, host=LOGIN, variables=()):
        """Without slurmd to do it, a command is put in its node's cgroups here."""
        entered = super().command(user, argv, host, variables)
        if self.is_slurm or host == LOGIN:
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
        return {line.split()[4] for line in lines}

    def take_logs(self):
        """What Slurm and the launchers have said since the last call."""
        return self.as_root(_TAKE_LOGS)

    def queued_limits(self):
        return self.as_root("squeue -h -t pd,r -o %l || :").split() if self.is_slurm else []

    def lasting_keys(self):
        """Under Slurm with no site, a job's etcd is among its files."""
        if self.is_site or self.is_slurm:
            keys = super().lasting_keys()
        else:
            listings = (self.python(_OWN_KEYS, user=user, host=self.desk) for user in PLAYERS)
            keys = [key for listing in listings for key in lasting(json.loads(listing))]
        return [key for key in keys if not key.startswith(_KEPT_KEYS)]

    def _configure_slurm(self):
        """By default, a job that has ended during a cut holds its nodes for another 100 s."""
        super()._configure_slurm()
        with (self.root_of() / "etc/slurm/slurm.conf").open("a") as settings:
            settings.write("SlurmdTimeout=90\n")

    def _start_scheduler(self, plugin, admin_options):
        if self.is_slurm:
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
