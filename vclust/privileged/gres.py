"""Which of a site's PCI devices Slurm has allocated to a job on this host.

The controller is asked, since a user can set any variable of the job's that would say so.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, RangeSet
from msgspec.structs import replace

from ..config.site_networks import Pool
from ..model.errors import Denied, UsageError
from .programs import run


def ask_slurm(job: str, env: Mapping[str, str]) -> str:
    """A job's GRES here, such as `gpu:a100:2(IDX:0,3)`. `env` is slurmstepd's own."""
    if "SLURMD_NODENAME" not in env:
        raise UsageError("the plugin is too old for PCI devices.", "Run: vclust admin init")
    programs = Path(os.readlink(f"/proc/{os.getppid()}/exe")).parents[1] / "bin"
    # The id alone may also stand for other tasks of an array.
    rows = run(f"{programs}/squeue", "--noheader", "-j", job, "-o", "%A %i", env=env)
    name = next((row.split()[1] for row in rows.splitlines() if row.split()[0] == job), job)
    text = run(f"{programs}/scontrol", "--details", "show", "job", name, env=env)
    return gres_in(text, env["SLURMD_NODENAME"])


def gres_in(text: str, node: str) -> str:
    """A node's GRES in scontrol's text, where a job's name can imitate a line, but hide none."""
    if len(blocks := re.findall(r"JOB_GRES=(?=.*\n((?: +Nodes=.*\n)*))", text)) != 1:
        raise Denied("Slurm's account of the job's GRES is missing, or is there twice.")
    lines = re.findall(r"Nodes=(\S+) .* GRES=(.*)", blocks[0])
    return "".join(it for hosts, it in lines if node in NodeSet(hosts, resolver=RESOLVER_NOGROUP))


def allocated(kind: str, pool: Pool, gres: str, vm_count: int) -> Pool:
    """The job's part of a pool. A device's index in Slurm is its place in the site's list."""
    indexes = RangeSet.fromlist(re.findall(rf"(?:^|,){kind}:[^(]*\(IDX:([0-9,-]+)\)", gres))
    own = tuple(it for index, it in enumerate(pool.addresses) if index in indexes)
    if len(own) < (needed := vm_count * pool.count):
        raise Denied(
            f"its VMs here need {needed} `{kind}` devices, and Slurm has given the job {len(own)}.",
            f"Ask for --gres={kind}:{needed}, which must have a `File` in gres.conf.",
        )
    return replace(pool, addresses=own, withheld=pool.addresses)
