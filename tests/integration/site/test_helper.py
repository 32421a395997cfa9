"""Every forged or malformed request is refused, and changes nothing."""

import json
import shlex
import uuid
from contextlib import contextmanager

import pytest

from tests.support.site.lab import HELPER, PREFIX
from tests.support.user import eventually

CREATE = {
    "cluster": str(uuid.UUID(int=1)),
    "name": None,
    "definition": "host",
    "time_limit": None,
    "vm_count": 1,
    "cpus": 1,
    "core_set": None,
    "exclusive": False,
    "may_wait": False,
    "memory": None,
    "enter": True,
}
AS_ALICE = "setpriv --reuid=alice --regid=alice --clear-groups"
ASK = f"echo {shlex.quote(json.dumps(CREATE))} | sudo -n {HELPER} create; exit"


@contextmanager
def unchanged(lab):
    def state():
        markers = {path: path.read_bytes() for path in lab.markers()}
        return lab.inside("revision"), markers, lab.job_cgroups(), lab.processes("vclust.")

    before = state()
    yield
    assert state() == before


def test_the_request_that_the_others_spoil_is_a_good_one(lab):
    delete = f'echo \'{{"cluster": "{CREATE["cluster"]}"}}\' | sudo -n {HELPER} delete'
    where = "cat /proc/$$/cpuset"
    lines = lab.sh(
        "alice", f"{ASK.removesuffix('; exit')}; {where}; {delete}; {where}"
    ).stdout.split("\n")
    assert lines[1] == f"{lines[3]}/vclust-{CREATE['cluster']}"


def test_malformed_requests(lab):
    spoilt = [
        {"cluster": "../../etc"},
        {"cluster": CREATE["cluster"] + "\n"},
        {"name": "a/../b"},
        {"definition": "\x1b[2J"},
        {"vm_count": 0},
        {"cpus": True},
        {"cpus": 1.0},
        {"core_set": [-1]},
        {"core_set": [9999]},
        {"exclusive": True, "vm_count": 9999},
        {"memory": "max"},
        {"uid": 0},
        {"user": "bob"},
        {"pid": 1},
        {"job": "1"},
    ]
    requests = [CREATE | change for change in spoilt]
    requests += [b"", b"[]", b"{", b"\xff", b"[" * 60000, b" " * 70000 + b"{}"]
    with unchanged(lab):
        for request in requests:
            assert "error" in lab.helper("alice", "create", request, 2)
        assert "error" in lab.helper("alice", "delete", {"cluster": "*"}, 2)
        assert "error" in lab.helper("alice", "init", {"user": "bob"}, 2)


def test_requests_about_another_users_job(lab):
    job = lab.detach("alice", "host")
    eventually(lambda: lab.state(job) == "running")
    cluster = {"cluster": lab.markers()[0].name}
    with unchanged(lab):
        for verb, request in [
            ("delete", cluster),
            ("delete", cluster | {"job": job, "force": True}),
            ("create", CREATE | cluster),
            ("create", cluster | {"job": job}),
        ]:
            assert "belongs to" in lab.helper("bob", verb, request, 125)["error"]
        mixed = {"cluster": CREATE["cluster"], "job": job}
        assert "no job" in lab.helper("bob", "delete", mixed, 2)["error"]
        assert "not registered" in lab.helper("bob", "create", mixed, 2)["error"]
        assert "has a job" in lab.helper("alice", "create", CREATE | cluster, 2)["error"]
        assert (
            "has a launcher" in lab.helper("alice", "create", cluster | {"job": job}, 125)["error"]
        )
    elsewhere = lab.helper("bob", "create", CREATE | cluster, 125, host="other")
    assert "belongs to another job" in elsewhere["error"]
    lab.sh("alice", f"vclust cancel {job}")


def test_sudo_allows_three_exact_commands_and_no_environment(lab):
    with unchanged(lab):
        for words in ("", " init x", " --help", " create --"):
            assert "password is required" in lab.sh("bob", f"sudo -n {HELPER}{words}", 1).stderr
        for words in ("-u alice", "-E", "PYTHONPATH=/tmp", "SUDO_UID=61001"):
            assert lab.sh("bob", f"sudo -n {words} {HELPER} init", 1).stdout == ""
        assert "only root" in lab.sh("bob", f"SUDO_UID=61001 {HELPER} init", 125).stdout
        forged = lab.json("bob", f"SUDO_UID=61001 SUDO_USER=alice sudo -n {HELPER} init; exit")
        assert forged["password"] == lab.inside("password", "bob")
        assert "running sudo" in lab.sh("root", f"SUDO_UID=61001 {HELPER} init; exit", 125).stdout


def test_a_caller_inside_a_schedulers_job_is_refused(lab):
    scheduler = lab.cgroups[1] / "slurm_first"
    scheduler.mkdir()
    as_alice = f"{AS_ALICE} bash -c {shlex.quote(ASK)}"
    with unchanged(lab):
        for script in (
            f"echo $$ >{scheduler}/cgroup.procs; {as_alice}",
            f"cp /bin/sh /tmp/slurmstepd; /tmp/slurmstepd -c {shlex.quote(as_alice + '; exit')}",
            f"SLURM_JOB_ID=7 {as_alice}",
        ):
            assert "scheduler's job" in lab.sh("root", script, 125).stdout
    scheduler.rmdir()


def test_a_job_stays_within_the_callers_own_cpuset(lab):
    narrow, last = lab.cgroups[0] / "narrow", (lab.cgroups[0] / "cpuset.cpus").read_text()
    cpu = last.strip().replace(",", "-").rpartition("-")[2]
    narrow.mkdir()
    (narrow / "cpuset.cpus").write_text(cpu)
    (narrow / "cpuset.mems").write_text((lab.cgroups[0] / "cpuset.mems").read_text())
    enter = f"echo $$ >{narrow}/cgroup.procs; HOME=~alice {AS_ALICE}"
    show = "grep -h -e Cpus_allowed_list -e narrow/vclust- /proc/self/status /proc/self/cpuset"
    found = lab.sh("root", f"cd ~alice; {enter} vclust alloc host:3 -- {show}").stdout.split()
    assert (found[1], len(found)) == (cpu, 3)
    assert (
        "may not use" in lab.sh("root", f"{enter} vclust alloc --core-set 0 host -- true", 2).stderr
    )
    narrow.rmdir()


@pytest.mark.parametrize(
    ("spoil", "mend", "path"),
    [
        ("chown alice", "chown root", "/etc/vclust/batch.yaml"),
        ("chmod o+w", "chmod o-w", "/etc/vclust"),
        ("chmod g+w", "chmod g-w", "/run/tls/ca.pem"),
        ("chmod o+r", "chmod o-r", "/etc/vclust/etcd-password"),
        ("chown alice", "chown root", "/run/opt"),
        ("chmod 1777", "chmod 755", f"{PREFIX}/lib/*/site-packages"),
        ("chmod o+w", "chmod o-w", f"{PREFIX}/lib/*/site-packages/vclust/privileged/cgroups.py"),
        ("chown alice", "chown root", f"{PREFIX}/lib/*/site-packages/grpc/_channel.py"),
    ],
)
def test_code_or_configuration_that_a_user_could_write_is_refused(lab, spoil, mend, path):
    with unchanged(lab):
        lab.sh("root", f"{spoil} {path}")
        try:
            error = lab.sh("alice", "vclust alloc host -- true", 2).stderr
        finally:
            lab.sh("root", f"{mend} {path}")
        lab.sh("alice", "vclust ps")
    assert f"{path.rpartition('/')[2]} " in error
