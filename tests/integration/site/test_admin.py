"""Setting a site up, with each kind of authentication."""

import yaml

from tests.support.site.lab import HELPER, PATCHED, PREFIX, TLS
from tests.support.user import eventually

FILES = "find /etc/vclust /etc/sudoers.d -type f -printf '%p %m %T@\\n' 2>/dev/null | sort; true"


def init(lab, options="", status=0):
    command = f"vclust admin init --etcd-servers {lab.servers} {TLS} {PATCHED} {options}"
    return lab.sh("root", command, status)


def test_a_dry_run_changes_nothing_and_a_second_run_finds_nothing_to_do(bare):
    assert "only root" in bare.sh("alice", "vclust admin init", 2).stderr
    planned = init(bare, "--dry-run --sudo-group alice").stdout
    assert f"{HELPER} create" in planned
    assert bare.sh("root", FILES).stdout == ""
    done = init(bare, "--sudo-group alice").stdout.splitlines()
    assert done == [line[6:] for line in planned.splitlines() if line.startswith("would ")]
    files = bare.sh("root", FILES).stdout
    assert [line.split()[:2] for line in files.splitlines()] == [
        ["/etc/sudoers.d/vclust", "440"],
        ["/etc/vclust/batch.yaml", "644"],
        ["/etc/vclust/etcd-password", "600"],
        ["/etc/vclust/user-secret", "600"],
    ]
    assert init(bare).stdout == bare.sh("root", "vclust admin init").stdout == "nothing to change"
    assert bare.sh("root", FILES).stdout == files
    assert "stop compacting" in init(bare, "--etcd-compaction none").stdout
    as_next_host = "rm /etc/sudoers.d/vclust; vclust admin init"
    assert bare.sh("root", as_next_host).stdout == "write /etc/sudoers.d/vclust"
    assert "closed to them" in init(bare, "--etcd-client-key /run/tls/root.key", 2).stderr
    bare.sh("alice", "vclust alloc host -- true")
    assert "Ask an admin" in bare.sh("bob", "vclust alloc host -- true", 125).stderr

    bare.sh("root", "mv /etc/vclust /run/first")
    assert "--root-password-file" in init(bare, status=125).stderr
    assert (
        "Copy /etc/vclust" in init(bare, "--root-password-file /run/first/etcd-password", 2).stderr
    )
    bare.sh("root", "mv /run/first /etc/vclust; chmod 644 /run/tls/root.key")
    same_as_root = "--etcd-client-cert /run/tls/root.pem --etcd-client-key /run/tls/root.key"
    assert "common name" in init(bare, same_as_root, 2).stderr


def test_a_file_that_lacks_only_vclusts_own_keys_is_completed(bare):
    text = b"type: local\nsettings:\n  etcd-servers: [x]\n  etcd-auth-type: password\n"
    bare.sh("root", "mkdir /etc/vclust; cat >/etc/vclust/batch.yaml", feed=text)
    init(bare)
    assert (bare.root / "etc/vclust/batch.yaml.old").read_bytes() == text
    bare.sh("alice", "vclust ps --all")


def test_a_slurm_site_gets_no_sudo_rules(bare):
    init(bare, "--type slurm --spank-plugin false")
    assert "sudoers" not in bare.sh("root", FILES).stdout
    assert yaml.safe_load((bare.root / "etc/vclust/batch.yaml").read_text())["type"] == "slurm"


def test_without_authentication_a_site_works_with_the_helper_or_with_a_users_own_file(bare):
    init(bare, "--etcd-auth-type none")
    assert "password" not in bare.sh("root", FILES).stdout
    where = "vclust alloc host -- cat /proc/self/cpuset"
    assert bare.sh("alice", where).stdout.count("/vclust-") == 2
    bare.sh("bob", "mkdir -p .config/vclust")
    bare.sh("bob", "grep -v setup-helper /etc/vclust/batch.yaml >.config/vclust/batch.yaml")
    assert bare.sh("bob", where).stdout.count("/vclust-") == 1  # the lab's own
    assert [job["user"] for job in bare.json("alice", "vclust ps -a --ended --json")] == [
        "alice",
        "bob",
    ]
    assert bare.leftovers() == []


def test_munge(bare):
    init(bare, "--etcd-auth-type munge --munge-brokers 127.0.0.1")
    files = "--key-file key --log-file log --seed-file seed --pid-file pid"
    bare.sh("root", f"cd /run/munge; mungekey -k key; munged {files}")
    assert "no vclust broker answered" in bare.sh("alice", "vclust ps --all", 125).stderr
    impostor = bare.start("bob", "python -c 'import inside; inside.false_broker()'")
    impostor.stdout.readline()
    assert "not from a vclust broker run by root" in bare.sh("alice", "vclust ps -a", 125).stderr
    impostor.wait()

    # With no capabilities, as its unit has it.
    unit = (bare.root / PREFIX[1:]).glob(
        "lib/*/site-packages/vclust/data/etc/vclust-broker.service"
    )
    assert "CapabilityBoundingSet=\n" in next(unit).read_text()
    broker = bare.start("root", "setpriv --bounding-set=-all --no-new-privs vclust-broker")
    assert broker.stderr.readline() == b"ready on 127.0.0.1\n"
    job = bare.detach("alice", "host")
    eventually(lambda: [j["state"] for j in bare.json("bob", "vclust ps -a --json")] == ["running"])
    bare.sh("root", f"vclust cancel {job}")
    bare.inside("set_password", "vclust-alice")
    bare.sh("alice", "vclust ps --all; ! ls .local/state/vclust/passwords")

    before = bare.inside("revision")
    answer, refusals = bare.inside("forged_logins", user="bob")
    assert [text.partition(":")[0] for text in refusals] == ["refused"] * 9
    assert "Unauthorized" in bare.inside("open_answer", answer, user="alice")
    assert bare.inside("open_answer", answer, user="bob") == bare.inside("password", "bob")
    assert bare.inside("revision") == before
    bare.sh("alice", "vclust ps")
    assert bare.leftovers() == []
