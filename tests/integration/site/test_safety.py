"""What a site refuses, and what it does so as to be no less safe than no site."""

import json
import shlex
from contextlib import closing

import pytest

from tests.support.site.lab import PATCHED, TLS, Lab
from tests.support.user import eventually

PLAIN_ETCD = """
ip address add 10.9.9.9/32 dev lo
etcd --data-dir /run/plain --listen-client-urls http://0.0.0.0:2500 --bcrypt-cost 4 \\
    --advertise-client-urls http://127.0.0.1:2500 --heartbeat-interval 10 --election-timeout 50 \\
    </dev/null >/dev/null 2>&1 &
"""


def init(lab, options="", status=0):
    return lab.sh("root", f"vclust admin init --etcd-servers {lab.servers} {TLS} {options}", status)


def faults(lab, check, user="alice"):
    """What doctor finds wrong in one of its checks."""
    found = json.loads(lab.sh(user, "vclust doctor --json", None).stdout)
    return [
        f"{it['status']}: {it['detail']} / {it['fix']}"
        for it in found
        if it["check"] == check and it["fix"]
    ]


def test_an_etcd_with_known_advisories_is_refused_until_the_admin_vouches_for_it(bare):
    error = init(bare, status=2).stderr
    assert "GHSA-xg4h-6gfc-h4m8" in error
    assert PATCHED in error
    assert not (bare.root / "etc/vclust").exists()
    init(bare, PATCHED)
    assert init(bare).stdout == "nothing to change"
    # The admin's word was for one release.
    bare.sh("root", r"sed -i 's/^  - 3\..*/  - 3.4.1/' /etc/vclust/batch.yaml")
    (fault,) = faults(bare, "etcd-safety")
    assert fault.startswith("failure: 127.0.0.1:2001 runs etcd 3.")
    assert fault.endswith(f"vclust admin init {PATCHED}")


@pytest.mark.slow
def test_a_member_that_cannot_be_checked_is_named(bare):
    said = init(bare, f"{PATCHED} --etcd-servers {bare.servers},no..name").stdout
    assert "to do: no..name:2379 has not told its release" in said


@pytest.mark.slow
def test_no_password_goes_over_plain_http_except_to_the_loopback(bare):
    bare.sh("root", PLAIN_ETCD)
    command = f"vclust admin init {PATCHED} --etcd-servers"
    assert "--etcd-ca-cert" in bare.sh("root", f"{command} 10.9.9.9:2500", 2).stderr
    assert "turn on etcd's authentication" in bare.sh("root", f"{command} localhost:2500").stdout
    bare.sh("root", f"{command} [::1]:2500; {command} 127.0.0.1:2500")
    bare.sh("root", "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")  # in the lab's namespace
    bare.sh("alice", "vclust alloc host -- true")
    bare.sh("root", "sed -i s/127.0.0.1/10.9.9.9/ /etc/vclust/batch.yaml")
    for command in ("vclust alloc host -- true", "vclust ps --all"):
        assert "has no TLS" in bare.sh("alice", command, 2).stderr
    (fault,) = faults(bare, "etcd")
    assert fault.startswith("failure: etcd at 10.9.9.9:2500 has no TLS")
    assert fault.endswith("vclust admin init --etcd-ca-cert FILE")


def test_a_name_that_is_given_again_brings_neither_keys_nor_password(bare):
    init(bare, PATCHED)

    def enrol(uid):
        return bare.inside("enrol_as", "carol", uid)

    first = enrol(61003)
    assert enrol(61003) == first
    assert bare.inside("keys_with", "carol", first, "old") == ["old"]
    second = enrol(61004)
    assert "authentication failed" in bare.inside("keys_with", "carol", first, "x")
    assert bare.inside("keys_with", "carol", second, "new") == ["new"]
    bare.sh("root", "vclust admin forget carol")
    third = enrol(61004)
    assert "authentication failed" in bare.inside("keys_with", "carol", second, "x")
    assert bare.inside("keys_with", "carol", third, "newer") == ["newer"]


@pytest.mark.slow
def test_a_name_does_not_pass_to_another_uid_while_its_jobs_run(bare):
    init(bare, PATCHED)
    job = bare.detach("alice", "host")
    bare.sh("alice", "vclust key put mine 1")
    assert "another uid still run" in bare.inside("enrol_as", "alice", 61009)
    bare.inside("enrol_as", "alice", 61001)
    assert bare.sh("alice", f"vclust key get mine; vclust cancel {job}").stdout == "1"
    assert "no account" in bare.sh("root", "vclust admin forget nobody", 2).stderr


@pytest.mark.slow
def test_jobs_use_a_private_etcd_while_one_user_has_filled_the_sites(installation):
    with closing(Lab(installation, 1, options=f"--quota-backend-bytes {8 << 20}")) as lab:
        init(lab, PATCHED)
        earlier = lab.detach("alice", "host")
        assert "is full" in lab.inside("fill", "bob")
        use = "sh -c 'vclust key put a b >/dev/null; vclust key get a'"
        done = lab.sh("alice", f"vclust alloc host -- {use}")
        assert done.stdout == "b"
        assert "the site's etcd is full, so this job uses your private one" in done.stderr
        detached = lab.detach("alice", "-J late host")
        assert lab.sh("alice", "vclust run -J late -- echo up").stdout == "up"
        listed = {job["id"]: job["state"] for job in lab.json("alice", "vclust ps --json")}
        assert listed == {earlier: "running", detached: "running"}
        batch = lab.sh("alice", "vclust batch host -- sh -c 'exit 3'").stdout
        lab.sh("alice", f"vclust wait {batch}", 3)
        (fault,) = faults(lab, "etcd-space")
        assert fault.startswith("warning: the site's etcd is full")

        lab.inside("free", "bob")
        assert faults(lab, "etcd-space") == []
        assert "full" not in lab.sh("alice", "vclust alloc host -- true").stderr
        lab.sh("alice", f"vclust cancel {earlier}")
        for launcher in lab.processes("vclust.launcher"):
            launcher.kill()
        lab.sh("alice", f"vclust wait {detached}", 125)
        lab.sh("alice", "vclust alloc -J late host -- true; vclust gc")
        eventually(lambda: not lab.processes(), 30)
        assert lab.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 3])
def test_a_hundred_hosts_log_in_at_once_to_meet_and_to_leave(installation, members):
    with closing(Lab(installation, members, options="--bcrypt-cost 10")) as lab:  # etcd's default
        init(lab, PATCHED)
        assert lab.inside("crowd", 100)["met"] == [100] * 100
        assert lab.leftovers() == []


def mounted(options, script):
    """Run a script as alice, with /run/open on storage that treats modes in its own way."""
    user = f"HOME=/run/home/alice setpriv --reuid=alice --regid=alice --clear-groups {script}"
    steps = f"""mkdir -p /run/open /run/store; chown alice /run/store; cd /
        bindfs --create-with-perms=a+rX {options} /run/store /run/open
        trap 'umount -l /run/open; rm -r /run/store' EXIT; {user}"""
    return f"unshare -m sh -ec {shlex.quote(steps)}"


@pytest.mark.slow
def test_keys_are_written_only_where_others_cannot_read_them(lab):
    alloc = "vclust alloc host -- sh -c 'stat -c %a /run/open/site-jobs/*/$VCLUST_JOB_ID'"
    in_jobs = f"env VCLUST_JOB_DIR=/run/open {alloc}"
    assert lab.sh("root", mounted("", in_jobs)).stdout == "700"
    error = lab.sh("root", mounted("--chmod-ignore", in_jobs), 2).stderr
    assert "is to hold keys, and its storage keeps its mode at 755" in error
    assert "VCLUST_JOB_DIR" in error
    script = "sh -c 'XDG_STATE_HOME=/run/open vclust ps --all; find /run/open -path \"*/passw*/*\"'"
    done = lab.sh("root", mounted("--chmod-ignore", script))
    assert "passwords is to hold keys" in done.stderr
    assert done.stdout == ""


@pytest.mark.slow
def test_an_inherited_posix_acl_lets_nobody_into_a_jobs_directory(lab):
    lab.sh("root", "install -d -o alice /run/acl; setfacl -m d:u:bob:rwx,d:o:rx /run/acl")
    job = lab.sh("alice", "VCLUST_JOB_DIR=/run/acl vclust alloc -d host").stdout
    lab.sh("alice", "chmod 755 /run/acl/site-jobs /run/acl/site-jobs/*")
    assert "Permission denied" in lab.sh("bob", f"ls /run/acl/site-jobs/first/{job}", 2).stderr
    lab.sh("alice", f"VCLUST_JOB_DIR=/run/acl vclust cancel {job}")
