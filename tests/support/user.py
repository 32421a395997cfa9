"""Drives the installed `vclust` as one ordinary user with an empty home."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
# Such a VM has no warm image yet, and beside all other tests its boot can take over a minute.
TWO_CPUS = "-c2 --boot-timeout 110"
CLIENT = """
import json
from vclust.batch.etcd_access import EtcdAccess
from vclust.config.settings import load_settings
from vclust.keystore.operations import delete, get, put
client = EtcdAccess(load_settings()).connect()
"""
_SUPERVISOR = "-m vclust.keystore."  # of the private etcd, in this release and in the first
_DUMP_KEYS = f"""{CLIENT}
print(json.dumps({{e.key: json.loads(e.value) for e in client.transact([get("/", True)]).entries}}))
"""


def eventually(condition, seconds=30):
    """It rests as long as a look has taken, so that waiting leaves the cores to the work."""
    deadline = (begun := time.monotonic()) + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(min(max(time.monotonic() - begun, 0.02), 0.5))
        begun = time.monotonic()
    return result


def find(top, pattern):
    """As `top.rglob(pattern)`, which raises if a directory goes while it is being searched."""
    found = (Path(at, name) for at, below, files in os.walk(top) for name in below + files)
    return [path for path in found if path.match(pattern)]


def is_living(process):
    """A zombie shows as `dead` for the moment in which it is reaped."""
    return process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def processes(*words):
    """Living processes that the tests started, with all of `words` in their arguments."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if is_living(process) and all(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def _strays():
    """Processes other than the private etcd. Each is read once, as any may exit meanwhile."""
    found = []
    for process in processes():
        with suppress(psutil.NoSuchProcess):
            line = " ".join(process.cmdline())
            if _SUPERVISOR not in line and "--data-dir=data" not in line:
                found.append(f"process {line}")
    return found


def wrap_qemu(user, arguments='"$@"', before=""):
    """The real QEMU, behind a script that notes each start in ~/starts."""
    qemu = (
        shutil.which(user.env.get("VCLUST_QEMU", "qemu-system-x86_64")) or "/usr/libexec/qemu-kvm"
    )
    script = (
        f'#!/bin/sh\nqemu={qemu}\necho "$*" >>{user.home}/starts\n{before}\nexec $qemu {arguments}'
    )
    user.env["VCLUST_QEMU"] = str(user.write("qemu", script, 0o755))


class User:
    def __init__(self, account, root, cache):
        self.account = account
        self.root = self.mkdir(root)
        self.home = self.mkdir(root / "home")
        self.local = self.mkdir(root / "local")
        self.tmp = self.mkdir(root / "tmp")
        self._started = []
        own = ("VCLUST_JOB", "VCLUST_IMAGE", "XDG_", "PYTHONUNBUFFERED", "ZDOTDIR", "ENV", "PS1")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(own)} | {
            "HOME": str(self.home),
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
            "SHELL": "/bin/sh",
            "TERM": "xterm",
            "TMPDIR": str(self.tmp),
            "VCLUST_LOCAL_DIR": str(self.local),
            "XDG_CACHE_HOME": str(cache),
        }
        self.write(".config/vclust/batch.yaml", "type: local\n")  # this machine has salloc

    def mkdir(self, path):
        path.mkdir(0o700)
        os.chown(path, self.account.uid, self.account.gid)
        return path

    def write(self, name, content, mode=0o644):
        path = self.home / name
        for parent in reversed(path.parents):
            if not parent.exists():
                self.mkdir(parent)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        os.chown(path, self.account.uid, self.account.gid)
        return path

    def configure(self, text):
        return self.write(".config/vclust/config.yaml", text)

    def start(self, script, env=None, **options):
        """`script` is for bash. One that begins with `exec` can be signalled directly."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", script],
            env=self.env | (env or {}),
            cwd=self.home,
            start_new_session=True,
            **self.account.switch,
            **pipes | options,
        )
        self._started.append(process)
        return process

    def sh(self, script, status=0, feed=b"", env=None, timeout=120):
        """Check the exit status, and return stdout and stderr as `out` and `err`."""
        process = self.start(script, env)
        stdout, stderr = process.communicate(feed, timeout)
        result = subprocess.CompletedProcess(script, process.returncode, stdout, stderr)
        result.out, result.err = (s.decode(errors="replace") for s in (stdout, stderr))
        assert status in (None, process.returncode), f"{script}\n{result.out[-2000:]}\n{result.err}"
        assert "Traceback" not in result.err or " -v" in script
        assert "internal error" not in result.err
        return result

    def lines(self, script, **options):
        return sorted(self.sh(script, **options).out.splitlines())

    def json(self, script, **options):
        return json.loads(self.sh(script, **options).out)

    def await_echo(self, script, typed):
        """Type that, and keep stdin open until it has come back. Return all of the output."""
        process, heard = self.start(script, bufsize=0), b""
        process.stdin.write(typed)
        while typed.strip() not in heard:
            heard += (more := process.stdout.read(1 << 16))
            assert more, process.stderr.read()
        heard += process.communicate(timeout=60)[0]
        assert process.returncode == 0
        return heard

    def detach(self, arguments):
        return self.sh(f"vclust alloc --detach {arguments}").out.strip()

    def job(self, job_id):
        return self.json(f"vclust show --json {job_id}")

    def python(self, code):
        return self.sh("python -", feed=code.encode()).out

    def stored(self):
        return json.loads(self.python(_DUMP_KEYS))

    def stop_etcd(self):
        for supervisor in processes(_SUPERVISOR):
            with suppress(psutil.NoSuchProcess):
                supervisor.terminate()
        eventually(lambda: not processes("--data-dir=data") and not processes(_SUPERVISOR))

    def leftovers(self, seconds=10):
        """Whatever shows that a job was here, other than its record."""
        try:  # a detached launcher exits just after it lets go of its job
            eventually(lambda: not _strays(), seconds)
            found = []
        except AssertionError:
            found = _strays()
        found += [f"directory {p}" for p in (*self.local.glob("clusters/*"), *self.tmp.iterdir())]
        if (self.local / "etcd/data").exists() and not found:
            kept = ("/vclust/global/ids/", "/vclust/global/ended/")
            found += [f"key {key}" for key in self.stored() if not key.startswith(kept)]
        if not found:
            self.stop_etcd()
            found += [f"socket {path}" for path in self.root.rglob("*") if path.is_socket()]
        return found

    def kill_everything(self):
        while remaining := processes():
            for process in remaining:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for process in self._started:
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with suppress(BrokenPipeError):
                    stream.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
