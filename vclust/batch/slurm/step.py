"""The job step of a cluster's node agents, and what Slurm's messages about it mean."""

import json
import re
from collections.abc import Sequence

from ...jobs.record import Job
from ...model import lifecycle
from ...model.host_lists import format_counts
from ...model.lifecycle import Ending
from ...model.placement import Placement
from ...model.states import State
from ...model.text import printable
from ...system import spawn
from ..scheduled.store import origin_of
from .tracker import step_name

HOST_VARIABLE = "SLURMD_NODENAME"
_TERMINATED = "got SIGTERM."
_BY_SLURM = {
    "DUE TO TIME LIMIT|exceeded its time limit": lifecycle.timed_out(),
    "DUE TO PREEMPTION": Ending(State.CANCELLED, "it was preempted", None),
    "DUE TO JOB REQUEUE": Ending(State.CANCELLED, "it was requeued", None),
    r"\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+( DUE to SIGNAL \w+)? \*\*\*": lifecycle.cancelled(),
}


def command_line(
    job: Job, placement: Placement, has_vms: bool, for_helper: str | None
) -> list[str]:
    """It overlaps every other step, so the user's own srun still gets the CPUs."""
    hosts = placement.hosts
    return [
        "srun",
        f"--jobid={origin_of(job).number}",
        f"--job-name={step_name(job)}",
        f"--nodes={len(hosts)}",
        f"--ntasks={len(hosts)}",
        *([f"--nodelist={','.join(hosts)}"] if origin_of(job).is_borrowed else []),
        *("--ntasks-per-node=1", "--overlap", "--whole", "--mem=0", "--cpu-bind=none"),
        *("--kill-on-bad-exit=1", "--wait=0", "--mpi=none", "--export=ALL", "--chdir=/"),
        *([f"--vm={for_helper}"] if for_helper else []),
        *spawn.module("vclust.node"),
        *["vms"] * has_vms,
        "remote",
        f"announce={HOST_VARIABLE}",
    ]


def helper_request(job: Job, placement: Placement, resource_set: str | None, password: bool) -> str:
    """It shows in `ps`, so it holds nothing that other users may not know."""
    request = {
        "cluster": job.cluster,
        "name": job.name if re.fullmatch(r"\w[\w.-]{0,63}", job.name or "", re.ASCII) else None,
        "definition": "".join(job.definition.split())[:1000],
        "time_limit": job.time_limit,
        "counts": format_counts([len(placement.ranks_on(host)) for host in placement.hosts]),
        "resource_set": resource_set,
        "password": password,
    }
    return json.dumps(request, separators=(",", ":"))


def diagnose(line: str, hosts: Sequence[str]) -> Ending | None:
    """The end that a line from srun or salloc announces."""

    def host(index: str) -> str:
        return hosts[int(index)] if int(index) < len(hosts) else f"host {index}"

    if found := re.search(r"vclust set-up failed on node ([0-9]{1,9}) (.*)", line):
        return lifecycle.failed(f"set-up failed on {host(found[1])}, {printable(found[2])}")
    if "unrecognized option '--vm" in line:
        return lifecycle.failed(
            "batch.yaml says that Slurm has vclust's plugin, and srun here has not loaded it. It "
            "must be built for each Slurm release: ask an admin to run `vclust admin init`."
        )
    if found := re.search(r"Node failure on (\S+)|Node (\S+) failed", line):
        return lifecycle.failed(f"its host {found[1] or found[2]} failed.")
    if found := re.search(r"io error with slurmstepd on node ([0-9]{1,9})", line):
        return lifecycle.failed(f"its host {host(found[1])} failed, or slurmstepd there did.")
    # srun then cancels the step itself. A plugin's failure has a better line of its own.
    if found := re.search(r"Task launch for \S+ failed on node (\S+): (?!.*(?i:plugin))(.*)", line):
        cause = printable(found[2])
        return lifecycle.failed(f"Slurm could not start the node agent on {found[1]}: {cause}.")
    if found := re.search(r"srun: error: (\S+): tasks? \S+: (.*)", line):
        if found[2] in ("Terminated", "Exited with exit code 143"):
            return lifecycle.failed(f"the node agent on {found[1]} {_TERMINATED}")
        return lifecycle.failed(f"the node agent on {found[1]} ended: {printable(found[2])}.")
    return next((end for sign, end in _BY_SLURM.items() if re.search(sign, line)), None)


def explains(later: Ending, first: Ending) -> bool:
    """A task's exit and its output reach srun separately, so the plugin's line may come second."""
    found = re.match(r"the node agent on (\S+) ended: ", first.reason)
    return found is not None and later.reason.startswith(f"set-up failed on {found[1]}, ")


def may_be_slurms_doing(ending: Ending) -> bool:
    """A job's end reaches each host separately, and only the first host reports its cause."""
    return ending.reason.endswith(_TERMINATED)
