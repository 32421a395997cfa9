"""A site in namespaces of its own: etcd members with TLS, munge, sudo, two users and two hosts."""

import compileall
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from tests.support.accounts import CHECKOUT
from tests.support.user import eventually, find, is_living
from vclust.system.machine.topology import cgroup_of

PREFIX = "/run/opt/vclust"
HELPER = f"{PREFIX}/bin/vclust-setup"
USERS = {"root": 0, "alice": 61001, "bob": 61002}
TLS = (
    "--etcd-ca-cert /run/tls/ca.pem "
    "--etcd-client-cert /run/tls/client.pem --etcd-client-key /run/tls/client.key"
)
PATCHED = "--etcd-is-patched"  # it is not, but the lab has no other etcd
_SET_UP = f"""
set -e
mount -t tmpfs -o mode=755 run /run
mkdir -p {PREFIX} /run/etc/upper /run/etc/work /run/tls /run/munge /run/other/run /run/other/tmp
mount --bind "$1" {PREFIX}
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work etc /etc
mount -t tmpfs tmp /tmp
mount -t tmpfs tmp /var/tmp
chmod 1777 /run/other/tmp
rm -rf /etc/vclust /etc/sudoers.d/*
ip link set lo up
hostname first
echo '127.0.0.1 localhost first other' >/etc/hosts
for user in alice:61001 bob:61002; do
    name=${{user%:*}} uid=${{user#*:}}
    echo "$name:x:$uid:$uid::/run/home/$name:/bin/sh" >>/etc/passwd
    echo "$name:x:$uid:" >>/etc/group
    echo "$name:*:20000::::::" >>/etc/shadow
    install -d -m 700 -o $name /run/home/$name
done
mkdir /run/home/root
cd /run/tls
key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2'
for name in ca stranger; do
    openssl req -x509 $key -subj /CN=$name -keyout $name.key -out $name.pem
done 2>/dev/null
for name in server client root; do
    openssl req -x509 $key -subj /CN=$name -keyout $name.key -out $name.pem \\
        -CA ca.pem -CAkey ca.key \\
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
done 2>/dev/null
openssl ecparam -name prime256v1 -genkey -noout -out jwt.key
openssl ec -in jwt.key -pubout -out jwt.pub 2>/dev/null
chmod 644 client.key
exec {PREFIX}/bin/python -c 'import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()'
"""


def install(target, checkout=CHECKOUT):
    """A copy of vclust and its dependencies that only root can write, as an admin would have."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", target], check=True)
    (packages,) = target.glob("lib/python*/site-packages")
    wanted, done = ["vclust-hpc"], set()
    while wanted:
        distribution = importlib.metadata.distribution(wanted.pop())
        if distribution.name not in done:
            done.add(distribution.name)
            needs = map(Requirement, distribution.requires or ())
            wanted += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
            for file in distribution.files if distribution.name != "vclust-hpc" else ():
                if ".." not in file.parts and file.locate().exists():
                    (packages / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(file.locate(), packages / file)
    shutil.rmtree(packages / "vclust", ignore_errors=True)
    shutil.copytree(checkout / "vclust", packages / "vclust")
    for name in ("schemas", "etc"):
        shutil.copytree(checkout / name, packages / "vclust/data" / name)
    shutil.copy(Path(__file__).with_name("inside.py"), packages)
    compileall.compile_dir(packages / "vclust", quiet=1)
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    for name, entry in project["scripts"].items():
        module = entry.removesuffix(":main")
        script = target / "bin" / name
        script.write_text(f"#!{PREFIX}/bin/python\nfrom {module} import main\nmain()\n")
        script.chmod(0o755)
    subprocess.run(["chmod", "-R", "go=u,go-w", target], check=True)


class Lab:
    def __init__(self, installation, members, tokens="simple", options=""):
        """`options` are for etcd."""
        homes = [cgroup_of("self", controller) for controller in ("cpuset", "freezer")]
        assert all(homes), "these tests need cgroup v1, where they can have cpusets of their own"
        self.cgroups = [Path(*home, f"vclust-lab-{os.urandom(4).hex()}") for home in homes]
        for cgroup in self.cgroups:
            cgroup.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            (self.cgroups[0] / name).write_text((self.cgroups[0].parent / name).read_text())
        namespaces = [
            "--mount",
            "--net",
            "--pid",
            "--uts",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", _SET_UP, "sh", installation],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        )
        assert self._holder.stdout.readline() == b"\n"
        self._pid = psutil.Process(self._holder.pid).children()[0].pid
        self._started = []
        self.root = Path(f"/proc/{self._pid}/root")
        self.servers = ",".join(f"127.0.0.1:{2001 + index}" for index in range(members))
        self._write_etcd_script(members, tokens, options)
        self.sh("root", f"for n in $(seq {members}); do sh /run/etcd.sh $n & done; wait")

    def _write_etcd_script(self, members, tokens, options):
        peers = ",".join(f"m{n}=http://127.0.0.1:300{n}" for n in range(1, members + 1))
        etcd = shutil.which(os.environ.get("VCLUST_ETCD", "etcd"))
        (self.root / "run/etcd.sh").write_text(f"""
            cd /run/tls
            clients=https://127.0.0.1:200$1 peer=http://127.0.0.1:300$1 log=/run/etcd$1.log
            {etcd} --name m$1 --data-dir /run/etcd$1 --initial-cluster {peers} \\
                --listen-client-urls $clients --advertise-client-urls $clients \\
                --listen-peer-urls $peer --initial-advertise-peer-urls $peer \\
                --cert-file server.pem --key-file server.key \\
                --client-cert-auth --trusted-ca-file ca.pem --enable-grpc-gateway=false \\
                --auth-token {tokens} --bcrypt-cost 4 {options} </dev/null >$log 2>&1 &
            echo $! >/run/etcd$1.pid
            for _ in $(seq 600); do grep -qs 'serving client' $log && exit; sleep 0.05; done
            exit 1
        """)

    def close(self):
        self._holder.stdin.close()
        self._holder.wait()
        self._holder.stdout.close()
        self.end_started()
        for cgroup in self.cgroups:
            for directory, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)

    def end_started(self):
        while self._started:
            with self._started.pop() as process:
                process.kill()

    def start(self, user, script, host="first"):
        """`script` runs in bash. The other host has its own name, /tmp and /run/vclust."""
        uid, home = USERS[user], f"/run/home/{user}"
        env = [f"HOME={home}", f"PATH={PREFIX}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"]
        argv = [
            "setpriv",
            f"--reuid={uid}",
            f"--regid={uid}",
            "--clear-groups",
            "env",
            "-i",
            "-C",
            home,
        ]
        argv += [*env, "bash", "-o", "pipefail", "-c", script]
        if host == "other":
            move = "hostname other; mkdir -p /run/vclust; mount --bind /run/other/run /run/vclust"
            move += '; mount --bind /run/other/tmp /tmp; exec "$@"'
            argv = ["unshare", "--uts", "--mount", "sh", "-ec", move, "sh", *argv]
        join = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self.cgroups)
        enter = ["nsenter", f"--target={self._pid}", "--mount", "--net", "--pid", "--uts"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = ["sh", "-ec", join + 'exec "$@"', "sh", *enter, *argv]
        self._started.append(subprocess.Popen(argv, start_new_session=True, **pipes))
        return self._started[-1]

    def sh(self, user, script, status=0, host="first", feed=b""):
        process = self.start(user, script, host)
        out, err = (data.decode(errors="replace") for data in process.communicate(feed, 200))
        assert status in (None, process.returncode), f"{script}\n{out[-2000:]}\n{err}"
        assert "internal error" not in out + err
        return subprocess.CompletedProcess(script, process.returncode, out.strip(), err)

    def json(self, user, script, **options):
        return json.loads(self.sh(user, script, **options).stdout)

    def detach(self, user, arguments, **options):
        return self.sh(user, f"vclust alloc --detach {arguments}", **options).stdout

    def state(self, job):
        return self.json("root", f"vclust show --json {job}")["state"]

    def inside(self, function, *arguments, user="root"):
        """Run a function of inside.py, in the lab."""
        call = f"import inside, json; print(json.dumps(inside.{function}(*{arguments!r})))"
        return self.json(user, f"python -c {shlex.quote(call)}")

    def helper(self, user, verb, request, status=0, **options):
        feed = request if isinstance(request, bytes) else json.dumps(request).encode()
        return self.json(
            user, f"sudo -n {HELPER} {verb}; exit", status=status, feed=feed, **options
        )

    def processes(self, *words, users=("alice", "bob")):
        found, namespace = [], os.readlink(f"/proc/{self._pid}/ns/pid")
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if (
                    process.uids().real in [USERS[user] for user in users]
                    and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                    and is_living(process)
                    and all(word in " ".join(process.cmdline()) for word in words)
                ):
                    found.append(process)
        return found

    def job_cgroups(self):
        return [path for cgroup in self.cgroups for path in find(cgroup, "vclust-*")]

    def markers(self):
        return [*self.root.glob("run/vclust/jobs/*"), *self.root.glob("run/other/run/jobs/*")]

    def leftovers(self):
        with suppress(AssertionError):
            eventually(lambda: not self.processes(), 10)
        found = self.processes()
        found += [*self.job_cgroups(), *self.markers(), *self.root.glob("tmp/vclust-*/clusters/*")]
        return found + self.inside("stray_keys")
