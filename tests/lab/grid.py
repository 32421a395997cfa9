"""The lab with a real Grid Engine and real sshd, in place of Slurm."""

import shlex
from pathlib import Path

from .driver import Driver
from .software import GRID, unpack_grid

_START_HOST = "mkdir /run/sshd; /usr/sbin/sshd -E /opt/lab/log/sshd; sge_execd >/dev/null 2>&1"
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
        """With no settings, there is no batch.yaml."""
        (self.home / ".config/vclust/batch.yaml").unlink(missing_ok=True)
        if settings:
            text = "\n  ".join(["type: drmaa\nsettings:", *settings])
            self.write(".config/vclust/batch.yaml", text)

    def _start_scheduler(self, plugin, admin_options):
        hosts = shlex.join(f"host-{node}" for node in self.nodes)
        self.as_root(f"set -- {hosts}\n{Path(__file__).with_name('grid.sh').read_text()}")
        for node in self.nodes:
            self.as_root(_START_HOST, node)
        self.as_root(_AWAIT_HOSTS)
