"""Lends a device and takes it back with root's own code, and dies after each write in turn.

It prints the writes that were made, and the device's driver after the next `take_back`. That is
much quicker under emulation than whole runs of the helper. The test has made `tee` obey /run/trap.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

from vclust.config.site_networks import Pool
from vclust.privileged import iommu, pci
from vclust.privileged.markers import locked_marker
from vclust.system.handles import Handle


def lend_and_take_back(address):
    with locked_marker("job", 0, Path("/run/crashes/jobs")) as job:
        job.save(launcher=Handle.of(os.getpid()))
        pci.lend(job, 61001, {"disk": Pool((address,))}, 1)
        job.remove()
    pci.take_back()


def main(address):
    for writes in count(1):
        Path("/run/trap").write_text(f"{writes} kill -KILL $PPID\n")
        Path("/run/writes").write_text("")
        if not (child := os.fork()):
            lend_and_take_back(address)
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            return
        made = Path("/run/writes").read_text().split()
        while pci.take_back():  # the last `tee` may not have exited yet
            pass
        override = (iommu.DEVICES / address / "driver_override").read_text().strip()
        sys.stdout.write(f"{len(made)} {made[-1]} {iommu.driver_of(address)} {override}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1])
