"""The lab, as tests use it."""

import json
import os
import shlex
import subprocess
from contextlib import suppress

import psutil

from tests.support.user import eventually, find, is_living

from .cluster import LOGIN, USERS, Lab

AS_ETCD_ADMIN = """
from vclust.privileged.trust import Trust, load_site
from vclust.privileged.users import connect
client = connect(load_site(Trust()))
"""
LIST_KEYS = """
import json
from vclust.keystore.operations import rpc, span
request = rpc.RangeRequest(**span("/", tree=True))
pairs = client.connection.call(rpc.KVStub, "Range", request).kvs
print(json.dumps({pair.key.decode(): [pair.value.decode(), pair.lease] for pair in pairs}))
"""


class Driver(Lab):
    LIST_BUSY = "squeue -h; sinfo -hN -p main -o '%N %t %E' | grep -v ' idle ' || :"
    END_JOBS = "scancel -u alice; scancel -u bob"

    def __init__(self, nodes=("a", "b", "c"), plugin=True, admin_options="", profile=()):
        self._started = []
        self.has_plugin = plugin
        super().__init__(nodes, plugin, admin_options, profile)
        self.home = self.root_of() / "home/alice"

    def close(self):
        super().close()
        self.end_started()

    def end_started(self):
        while self._started:
            with self._started.pop() as process:
                process.kill()

    def start(self, script, user="alice", host=LOGIN):
        argv = self.command(user, ["bash", "-o", "pipefail", "-c", script], host)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._started.append(subprocess.Popen(argv, text=True, start_new_session=True, **pipes))
        return self._started[-1]

    def finish(self, process, status=0, feed=""):
        out, err = process.communicate(feed, 150)
        assert status in (None, process.returncode), f"{process.args[-1]}\n{out[-2000:]}\n{err}"
        assert "internal error" not in err, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, process.returncode, out.strip(), err)

    def sh(self, script, status=0, feed="", **where):
        return self.finish(self.start(script, **where), status, feed)

    def out(self, script, **options):
        return self.sh(script, **options).stdout

    def json(self, script, **options):
        return json.loads(self.out(script, **options))

    def python(self, code, **options):
        return self.out(f"/opt/vclust/bin/python -c {shlex.quote(code)}", **options)

    def job(self, job_id):
        return self.json(f"vclust show --json {job_id}")

    def await_state(self, job_id, state):
        return eventually(lambda: (job := self.job(job_id))["state"] == state and job, 60)

    def slurm(self, job_id, field):
        return self.out(f"squeue -h -t all -j {job_id} -O {field}:200")

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.write_bytes(text.encode())
        path.chmod(mode)
        os.chown(path, USERS["alice"], USERS["alice"])

    def shadow(self, path, script):
        """Write alice a program at DIRECTORY/NAME. Returns what puts it first on a PATH."""
        directory = os.path.dirname(path)
        self.sh(f"mkdir -p {directory}")
        self.write(path, f"#!/bin/sh\n{script}\n", 0o755)
        return f"PATH=$PWD/{directory}:$PATH"

    def late_srun(self, words):
        """As `shadow`, for an srun that keeps its lines with those words until it ends."""
        hold = f'case $it in *"{words}"*) held="$held$it\\n";; *) printf "%s\\n" "$it";; esac'
        lines = f'while read -r it; do {hold}; done; printf %b "$held"'
        return self.shadow("holding/srun", f'/usr/bin/srun "$@" 2>&1 | {{ {lines}; }}')

    def processes(self, host, *words, users=("alice", "bob")):
        found = []
        for process in self.init_of(host).children(recursive=True):
            with suppress(psutil.Error):
                if (
                    process.uids().real in [USERS[user] for user in users]
                    and is_living(process)
                    and all(word in " ".join(process.cmdline()) for word in words)
                ):
                    found.append(process)
        return found

    def client(self, *words):
        """A process that `start` has run on the login node."""
        family = (psutil.Process(p.pid).children(True) for p in self._started if p.poll() is None)
        matches = (
            p for some in family for p in some if words == tuple(p.cmdline()[2:][: len(words)])
        )
        return next(matches)

    def devices(self, host):
        listing = (self.root_of(host).parent / "net/dev").read_text().splitlines()[2:]
        return {line.partition(":")[0].strip() for line in listing} - {"lo", "eth0", "ib0"}

    def markers(self, host):
        return list(self.root_of(host).glob("run/vclust-steps/*"))

    def private_keys(self):
        states = self.root_of().glob("home/*/.local/state/vclust")
        return [path for state in states for path in find(state, "member.pem")]

    def keys(self):
        return json.loads(self.python(AS_ETCD_ADMIN + LIST_KEYS, user="root"))

    def leftovers(self):
        def on_hosts():
            found = self.as_root(self.LIST_BUSY).splitlines()
            for host in (LOGIN, *self.nodes):
                for process in self.processes(host):
                    with suppress(psutil.NoSuchProcess):
                        found.append(f"on {host}: {shlex.join(process.cmdline())}")
                found += self.root_of(host).glob("tmp/vclust-*/clusters/*")
            for host in self.nodes:
                found += [*self.devices(host), *self.markers(host)]
                found += self.root_of(host).glob("tmp/vclust-*/nodes/*")
            return found + self.private_keys()

        with suppress(AssertionError):
            eventually(lambda: not on_hosts(), 20)
        return on_hosts() + self.lasting_keys()

    def lasting_keys(self):
        return lasting(self.keys()) if self.has_plugin else []


def lasting(keys):
    """Those of a job that no lease will take away."""
    return [
        key
        for key, (_, lease) in keys.items()
        if not key.endswith(("/compaction", "/counter")) and not (lease and "/public/" not in key)
    ]
