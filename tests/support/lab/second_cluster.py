"""A second Slurm cluster beside the lab's, with the slurmdbd that joins them."""

import re

PACKAGES = ("slurmdbd", "mariadb-server-core", "mariadb-client-core")
ACCOUNTING = "AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=login"
CONFIGURATION = "/opt/lab/far/slurm.conf"
_DBD = """\
DbdHost=login
SlurmUser=root
LogFile=/opt/lab/log/slurmdbd
PidFile=/run/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
# The database is there from the start: with MariaDB 11.8's client, a slurmdbd that makes it fails.
_START = """
mkdir -p /opt/lab/db/slurm_acct_db
mariadbd --no-defaults --user=root --datadir=/opt/lab/db --socket=/run/db.sock \\
    --skip-grant-tables --bind-address=127.0.0.1 </dev/null >/opt/lab/log/db 2>&1 &
await() { for _ in $(seq 600); do ! "$@" >/dev/null 2>&1 || return 0; sleep 0.1; done; "$@"; }
await grep -q 'ready for connections' /opt/lab/log/db
slurmdbd
await sacctmgr list cluster
sacctmgr --immediate add cluster lab far
"""
_FEDERATE = """
sacctmgr --immediate add federation both clusters=lab,far
for _ in $(seq 600); do
    ! scontrol show federation | grep -q 'Sibling.*Yes/Yes' || exit 0; sleep 0.1
done
scontrol show federation >&2; exit 1
"""


def start(lab):
    """The lab's last node is left out of its own slurm.conf, and goes into this one."""
    lab.put(lab.slurm_dir / "slurmdbd.conf", _DBD, 0o600)
    lab.as_root(_START)
    text = re.sub(r"(?m)^NodeName=.*\n", "", lab.read(lab.slurm_dir / "slurm.conf"))
    for old, new in (("=lab\n", "=far\n"), ("/state", "/far"), ("/slurmctld", "/far")):
        text = text.replace(old, new)
    own = f"SlurmctldPort=6827\nSlurmctldPidFile=/run/far.pid\n{lab.node_line(lab.nodes[-1])}\n"
    lab.as_root(f"cp -R {lab.slurm_dir} /opt/lab/far")
    lab.put(CONFIGURATION, own + text)
    lab.as_root(f"slurmctld -f {CONFIGURATION}")


def federate(lab):
    lab.as_root(_FEDERATE)
