"""The lab of real hosts, as tests use it."""

import json
import subprocess

from tests.support.lab.driver import AS_ETCD_ADMIN, LIST_KEYS, lasting
from tests.support.user import eventually

from .hosts import HOSTS, LOGIN, RealLab

_LEFT_ON_A_HOST = """
pgrep -au alice | grep -Ev 'systemd --user|sd-pam' || :
ls -d /tmp/vclust-*/nodes/* /tmp/vclust-*/clusters/* /run/vclust-steps/* /run/vclust/jobs/* \\
    /var/lib/slurm/jobs/a/* /sys/class/net/vc* 2>/dev/null || :
find /sys/fs/cgroup -type d '(' -name 'job_*' -o -name 'vclust-*-*-*' ')'
find /tmp /dev/shm /run -xdev -user alice -size +1024k -printf '%p takes %k KiB of memory\\n' |
    grep -Ev 'takes [0-9]{1,3} KiB' || :
"""
_LEFT_AT_THE_SITE = """
squeue -h
sinfo -hN -o '%N %t %E' | grep -v ' idle ' || :
find /srv/home -name member.pem -o -name '.nfs*'
"""
_RECORDS_OF_LOCAL_JOBS = ("/vclust/global/ids/", "/vclust/global/ended/")


class Driver(RealLab):
    def __init__(self):
        super().__init__()
        # A lab that is borrowed has its owner's shell on the login node.
        self._owners = set(self.as_root("pgrep -au alice || :").decode().splitlines())

    def sh(self, script, status=0, user="alice", host=LOGIN, feed=""):
        argv = self.command(user, ["bash", "-eo", "pipefail", "-c", script], host)
        done = subprocess.run(argv, input=feed, capture_output=True, text=True)
        assert status in (None, done.returncode), f"{script}\n{done.stdout}\n{done.stderr}"
        assert "internal error" not in done.stderr, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def out(self, script, **options):
        return self.sh(script, **options).stdout.strip()

    def json(self, script, **options):
        return json.loads(self.out(script, **options))

    def python(self, code, **options):
        return self.out("/opt/vclust/bin/python -", feed=code, **options)

    def leftovers(self):
        """Jobs, processes, cgroups, directories, devices, keys, and files that take memory."""

        def on_hosts():
            found = [self.as_root(_LEFT_AT_THE_SITE), *self.everywhere(_LEFT_ON_A_HOST, HOSTS)]
            return [it for it in b"".join(found).decode().splitlines() if it not in self._owners]

        try:
            eventually(lambda: not on_hosts(), 120)
        except AssertionError:
            return on_hosts()
        if not self.has_plugin:
            return []
        keys = lasting(json.loads(self.python(AS_ETCD_ADMIN + LIST_KEYS, user="root")))
        return [key for key in keys if not key.startswith(_RECORDS_OF_LOCAL_JOBS)]
