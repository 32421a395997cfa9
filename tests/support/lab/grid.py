"""The lab with a real Grid Engine and real sshd, in place of Slurm."""

import shlex
from pathlib import Path

from .driver import Driver
from .software import GRID, unpack_grid

_START_HOST = "mkdir /run/sshd; /usr/sbin/sshd -E /opt/lab/log/sshd; sge_execd >/dev/null 2>&1"
_START_MASTER = """
sge_qmaster </dev/null >/opt/lab/log/qmaster 2>&1
for _ in $(seq 300); do ! qconf -sm >/dev/null 2>&1 || exit 0; sleep 0.1; done
cat /opt/lab/log/qmaster /opt/lab/spool/qmaster/messages >&2; exit 1
"""
_RESTART_EXECD = """
pid=$(cat /opt/lab/spool/execd/host-{node}/execd.pid)
kill -KILL $pid
for _ in $(seq 300); do [ -e /proc/$pid ] || break; sleep 0.05; done
sge_execd >/dev/null 2>&1
"""
# The job stays until vclust has tidied up, since Grid Engine kills all that is left of one.
_IN_JOB = """\
#!/bin/bash
job=$(mktemp ~/job.XXXXXX)
{
    printf '%q ' "$@"
    echo '; status=$?; for _ in $(seq 200); do'
    echo '[ -n "$(find /tmp/vclust-*/clusters -mindepth 1)" ] || break; sleep 0.1; done'
    echo 'exit $status'
} >"$job"
exec qrsh -now no -cwd -pe spread 4 bash "$job"
"""
_AWAIT_HOSTS = """
for _ in $(seq 600); do [ -n "$(qstat -f -qs u)" ] || exit 0; sleep 0.05; done
qstat -f >&2; tail /opt/lab/spool/*/messages /opt/lab/spool/execd/*/messages >&2; exit 1
"""


class GridDriver(Driver):
    """The parallel environment `spread` deals slots to hosts one by one, and `pairs` two each."""

    LIST_BUSY = "qstat -u '*'"
    END_JOBS = "qdel -u alice || :"
    packages = GRID / "root"

    def __init__(self, nodes):
        unpack_grid()
        super().__init__(nodes, plugin=False)

    def configure(self, *settings):
        lines = ["type: drmaa\nsettings:", "parallel-environment: spread", *settings]
        self.write(".config/vclust/batch.yaml", "\n  ".join(lines))

    def client(self, *words):
        """A process that `in-job` has run."""
        found = (process for host in self.nodes for process in self.processes(host))
        return next(p for p in found if words == tuple(p.cmdline()[2:][: len(words)]))

    def install(self, name, script):
        path = f"/usr/local/bin/{name}"
        self.as_root(f"printf %s {shlex.quote(script)} >{path}; chmod 755 {path}")

    def start_master(self):
        """Left to themselves, its hosts would take minutes to come back."""
        self.as_root(_START_MASTER)
        for node in self.nodes:
            self.as_root(_RESTART_EXECD.format(node=node), node)
        self.as_root(_AWAIT_HOSTS)

    def kill_master(self):
        self.as_root("kill -KILL $(cat /opt/lab/spool/qmaster/qmaster.pid)")

    def _start_scheduler(self, plugin, admin_options):
        script = Path(__file__).with_name("grid.sh").read_text()
        hosts = shlex.join(f"host-{node}" for node in self.nodes)
        self.as_root(f"start_master() ({_START_MASTER})\nset -- {hosts}\n{script}")
        self.install("in-job", _IN_JOB)
        for node in self.nodes:
            self.as_root(_START_HOST, node)
        self.as_root(_AWAIT_HOSTS)
