"""A site of `type: local`, on cgroup v2 under systemd."""

import re
import shlex

import pytest

INIT = """
ln -sf /opt/vclust/bin/vclust /usr/local/bin/
rm -f /etc/vclust/batch.yaml
install -m 644 /etc/etcd/ca.pem /etc/vclust/etcd-ca.pem
vclust admin init --etcd-servers etcd --etcd-ca-cert /etc/vclust/etcd-ca.pem --etcd-is-patched
"""
# The job's command. It leaves a process that only its cgroup can find.
SHOW = """
cgroup=$(cut -d: -f3 /proc/self/cgroup)
echo "cgroup=$cgroup"
for file in cpuset.cpus memory.max; do echo "$file=$(cat /sys/fs/cgroup$cgroup/$file)"; done
echo "delegated=$(systemctl show -P Delegate $(basename ${cgroup%/*}))"
echo >/dev/udp/b/9 && echo sent=yes || echo sent=no
setsid -f env -i sleep 3000 </dev/null >/dev/null 2>&1
"""
JOB = f"vclust alloc --mem-per-cpu 100M host -- bash -c {shlex.quote(SHOW)}"
SLICE = "/user.slice/user-61001.slice"


@pytest.fixture(scope="module")
def local_site(hosts):
    hosts.set_up_slurm(plugin=False)
    hosts.as_root(INIT)
    return hosts


def facts(site, argv):
    lines = site.out(shlex.join(argv), user="root").splitlines()
    assert site.leftovers() == []
    assert site.out("systemctl list-units --all --no-legend 'vclust-*.scope'") == ""
    return dict(line.split("=") for line in lines)


def test_a_sessions_job_gets_a_delegated_scope_in_the_users_slice(local_site):
    found = facts(local_site, ["runuser", "--login", "alice", "--command", JOB])
    assert re.fullmatch(rf"{SLICE}/(vclust-[-0-9a-f]+)\.scope/\1", found.pop("cgroup"))
    limit = str(100 + 12 + 256 << 20)
    assert found == {"cpuset.cpus": "0", "memory.max": limit, "delegated": "yes", "sent": "yes"}


@pytest.mark.parametrize(
    ("rule", "sent"), [("MemoryMax=900M", "yes"), ("IPAddressDeny=10.200.0.3", "no")]
)
def test_a_job_stays_within_a_session_that_has_a_limit_or_a_filter(local_site, rule, sent):
    session = ["systemd-run", "--scope", "--unit=limited", "--slice=user-61001.slice"]
    session += ["-pTasksMax=infinity", f"-p{rule}", "runuser", "-u", "alice", "--"]
    found = facts(local_site, [*session, "bash", "-c", f"cd; {JOB}"])
    assert re.fullmatch(rf"{SLICE}/limited\.scope/vclust-[-0-9a-f]+", found["cgroup"])
    assert (found["memory.max"], found["sent"]) == ("", sent)
