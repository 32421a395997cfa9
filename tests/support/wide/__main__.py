import os
import resource
import sys

from vclust.batch.local import placement as fitting
from vclust.batch.local.allocation import LocalAllocation
from vclust.cli.main import main
from vclust.model.hosts.placement import Placement, Slot
from vclust.protocol import certificates
from vclust.protocol.hosts import ScheduledHosts
from vclust.system import spawn

count, files, *command = sys.argv[1:]
# In the place of srun. It starts first, so that the limit does not hold for it.
hosts = spawn.start_piped(
    spawn.module("tests.support.wide.hosts"), os.environ, stderr=None, cwd=None
)


def place(request, host, promised):
    return Placement(Slot("host", f"n{rank}", 1, 0, ()) for rank in range(int(count)))


def launch(allocation):
    certificates.issue(allocation.directory.path, allocation.job.cluster)
    return hosts, ScheduledHosts("", {})


fitting.place = place
LocalAllocation.launch = launch
LocalAllocation._node_agent = lambda _: hosts
LocalAllocation._host_addresses = lambda it: dict.fromkeys(it.placement.hosts, "127.0.0.1")
resource.setrlimit(resource.RLIMIT_NOFILE, (int(files), int(files)))
sys.argv[1:] = ["alloc", "--backend", "local", f"host:{count}", "--", *command]
main()
