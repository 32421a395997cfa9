"""doctor, and the helper's log, at a site."""

import json

from tests.support.site.lab import HELPER
from tests.support.site.syslog_listener import listening


def test_the_helper_logs_who_asked_for_what_also_when_it_refuses(lab):
    asks = f"vclust alloc -J mine host:2 -- true; echo {{ | sudo -n {HELPER} create"
    alice = (
        f"HOME=/run/home/alice setpriv --reuid=alice --regid=alice --clear-groups sh -c '{asks}'"
    )
    said = lab.sh("root", listening(alice))
    created, deleted, refused = (it for it in said.stdout.split("\n") if "vclust-setup[" in it)
    for line, priority in ((created, "<86>"), (deleted, "<86>"), (refused, "<84>")):
        assert line.startswith(priority)
        assert " user=alice uid=61001" in line
    assert ": create " in created
    assert 'name="mine" definition="host:2"' in created
    assert ": delete " in deleted
    assert "refused: the request is not JSON" in refused
    assert "password" not in said.stdout.lower().replace("a password is", "")


def findings(lab, script, status):
    found = json.loads(lab.sh("root", script, status).stdout)
    return {(it["check"], it["status"]): f"{it['detail']} / {it['fix']}" for it in found}


def test_doctor_checks_members_credentials_and_sudo_rules(lab):
    doctor = (
        "HOME=/run/home/bob setpriv --reuid=bob --regid=bob --clear-groups vclust doctor --json"
    )
    sound = findings(lab, f"cd /; {doctor}", 0)
    assert {("sudo", "ok"), ("helper", "ok"), ("credentials", "ok"), ("etcd", "ok")} <= sound.keys()
    assert "expires in 2 days" in sound["credentials", "warning"]
    spoil = """cd /; sed s/127.0.0.1:2003/127.0.0.1:2009/ /etc/vclust/batch.yaml >/run/batch.yaml
        chmod 666 /run/batch.yaml; mount --bind /run/batch.yaml /etc/vclust/batch.yaml
        mount -t tmpfs -o mode=755 rules /etc/sudoers.d"""
    spoilt = findings(lab, f"unshare -m sh -c '{spoil}; {doctor}'", 1)
    assert "127.0.0.1:2009 does not serve" in spoilt["etcd", "warning"]
    assert "/ As root, run: vclust admin init" in spoilt["sudo", "failure"]
    assert "has mode 666" in spoilt["helper", "failure"]
