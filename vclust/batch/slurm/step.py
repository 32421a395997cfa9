"""The job step of a cluster's node agents, and what Slurm's messages about it mean."""

import re
from collections.abc import Sequence

from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import Cause
from ...model.hosts.placement import Placement
from ...model.lifecycle import Ending, failed
from ...model.text import printable
from ...privileged.messages import CreateStep, DeviceDemand
from ...system import codec, spawn
from .commands import NO_ANSWER, step_name
from .host_lists import format_counts
from .states import PREEMPTED

HOST_VARIABLE = "SLURMD_NODENAME"
# A step inherits the job's GPUs for each task, and an agent is one task. Steps ignore a count for
# each socket, so one that names it gets all of the job's GPUs on each host, however many those are.
ALL_GPUS = "--gpus-per-socket=1"
ON_PREEMPTION, ON_REQUEUE = "on preemption", "on a requeue"
_REQUEUED = lifecycle.imposed("it was requeued")
# The ends at which a job with --ckpt saves itself, in the time until KILL.
EVICTIONS = {
    lifecycle.TIMED_OUT: "at its time limit",
    PREEMPTED: ON_PREEMPTION,
    _REQUEUED: ON_REQUEUE,
}
_BY_SLURM = {
    "DUE TO TIME LIMIT|exceeded its time limit": lifecycle.TIMED_OUT,
    "DUE TO PREEMPTION": PREEMPTED,
    "DUE TO JOB REQUEUE": _REQUEUED,
    r"\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+( DUE to SIGNAL \w+)? \*\*\*": lifecycle.CANCELLED,
}


def command_line(
    job: Job, placement: Placement, options: Sequence[str], has_vms: bool, for_helper: str | None
) -> list[str]:
    """The srun that starts the agents. It overlaps other steps, so the user's still get CPUs."""
    hosts = placement.hosts
    return [
        "srun",
        f"--jobid={job.scheduler.number}",
        f"--job-name={step_name(job)}",
        f"--nodes={len(hosts)}",
        f"--ntasks={len(hosts)}",
        *options,
        *("--ntasks-per-node=1", "--overlap", "--whole", "--mem=0", "--cpu-bind=none"),
        *("--kill-on-bad-exit=1", "--wait=0", "--mpi=none", "--export=ALL", "--chdir=/"),
        *([f"--vm={for_helper}"] if for_helper else []),
        *spawn.module("vclust.node"),
        *(["vms"] if has_vms else []),
        "remote",
        f"announce={HOST_VARIABLE}",
    ]


def helper_request(
    job: Job,
    placement: Placement,
    resource_set: str | None,
    password: bool,
    devices: DeviceDemand | None,
) -> str:
    """What the plugin passes to the setup helper. It shows in `ps`, so it holds no secret."""
    request = CreateStep(
        cluster=job.cluster,
        name=job.name if re.fullmatch(r"\w[\w.-]{0,63}", job.name or "", re.ASCII) else None,
        definition=job.short_definition,
        time_limit=job.time_limit,
        counts=format_counts(dealt_counts(placement)),
        resource_set=resource_set,
        password=password,
        devices=devices,
    )
    return codec.encode(request).decode()


def dealt_counts(placement: Placement) -> list[int]:
    """How many of the next ranks each host takes, round after round. Blocks need one round."""
    counts, last = list[int](), placement.host_count
    for rank in range(placement.vm_count):
        if (index := placement.host_index(rank)) < last:
            counts += [0] * placement.host_count
        counts[index - placement.host_count] += 1
        last = index
    return counts


def diagnose(line: str, hosts: Sequence[str]) -> Ending | None:
    """The end that a line from srun or salloc announces."""

    def host(index: str) -> str:
        return hosts[int(index)] if int(index) < len(hosts) else f"host {index}"

    if found := re.search(r"vclust set-up failed on node ([0-9]{1,9}) (.*)", line):
        reason = f"set-up failed on {host(found[1])}, {printable(found[2])}"
        return failed(reason, Cause.HELPER, host(found[1]))
    if "unrecognized option '--vm" in line:
        return failed(
            "batch.yaml says that Slurm has vclust's plugin, and srun here has not loaded it. It "
            "must be built for each Slurm release: ask an admin to run `vclust admin init`.",
            Cause.HELPER,
        )
    found = re.search(r"Unable to (?:confirm allocation|create step) for job \S+ (.*)", line)
    if found and NO_ANSWER.search(found[1]):
        reason = f"Slurm did not answer when its node agents were to start: {printable(found[1])}."
        return failed(reason, Cause.SCHEDULER_AWAY)
    if found := re.search(r"Node failure on (\S+)|Node (\S+) failed", line):
        return failed(f"its host {found[1] or found[2]} failed.", Cause.HOST)
    if found := re.search(r"io error with slurmstepd on node ([0-9]{1,9})", line):
        reason = f"its host {host(found[1])} failed, or slurmstepd there did."
        return failed(reason, Cause.HOST)
    # srun then cancels the step itself. A plugin's failure has a better line of its own.
    if found := re.search(r"Task launch for \S+ failed on node (\S+): (?!.*(?i:plugin))(.*)", line):
        reason = f"Slurm could not start the node agent on {found[1]}: {printable(found[2])}."
        return failed(reason, Cause.SCHEDULER)
    if found := re.search(r"srun: error: (\S+): tasks? \S+: (.*)", line):
        agent = f"the node agent on {found[1]}"
        if found[2] in ("Terminated", "Exited with exit code 143"):
            return failed(f"{agent} got SIGTERM.", Cause.NODE_AGENT_TERMINATED, found[1])
        return failed(f"{agent} ended: {printable(found[2])}.", Cause.NODE_AGENT, found[1])
    return next((end for sign, end in _BY_SLURM.items() if re.search(sign, line)), None)


def explains(later: Ending, first: Ending) -> bool:
    """Whether `later` is why an agent has exited. Its output may reach srun after its exit."""
    causes = (first.cause, later.cause)
    return causes == (Cause.NODE_AGENT, Cause.HELPER) and first.host == later.host
