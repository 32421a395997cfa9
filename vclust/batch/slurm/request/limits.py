"""Recognises a pending job that can never start as it was asked for.

Slurm queues such a job, unless the site sets EnforcePartLimits or DenyOnLimit. Its reason alone
does not tell: `PartitionNodeLimit` may also mean that nodes are down, and a job in several
partitions shows the reason of only one.
"""

import re
from collections.abc import Mapping

from ....model.errors import UsageError, VclustError
from ....model.units import format_duration, parse_time_limit
from ....system.debug_log import debug, ignored
from ..commands import Slurm

_OF_PARTITION = re.compile(r"Partition(Config|NodeLimit|TimeLimit)")
# Slurm holds the limits on CPUs and memory against the nodes that are free now, so they may pass.
_OF_ONE_JOB = re.compile(r"(QOS|Assoc)Max(WallDuration|Node)PerJobLimit")
_NEVER_SATISFIED = "DependencyNeverSatisfied"
Fields = Mapping[str, str]


def is_suspect(reason: str) -> bool:
    is_limit = _OF_PARTITION.fullmatch(reason) or _OF_ONE_JOB.fullmatch(reason)
    return bool(is_limit) or reason == _NEVER_SATISFIED


def refusal(slurm: Slurm, job_id: str) -> UsageError | None:
    """The error for a job that cannot start. None if it can, or if Slurm does not say."""
    with ignored(VclustError):
        job = _fields(holding.text) if (holding := slurm.holding(job_id)) else {}
        if job.get("JobState") == "PENDING" and is_suspect(job.get("Reason", "")):
            listed = slurm.ask("scontrol --all --oneliner show partition").splitlines()
            if why := obstacle(job, [*map(_fields, listed)]):
                return UsageError(
                    f"the job cannot start as asked: {why}.",
                    "Change the request, or choose another partition with -p; see `sinfo`.",
                )
    return None


def withdraw_if_hopeless(slurm: Slurm, job_id: str) -> None:
    """Cancel a job that has just been submitted and cannot start, and raise its refusal."""
    if not (error := refusal(slurm, job_id)):
        return
    try:
        slurm.cancel(job_id)
    except VclustError as fault:  # then it stays on record, for `ps` and `cancel`
        debug("%s", fault)
        return
    raise error


def obstacle(job: Fields, partitions: list[Fields]) -> str:
    """What keeps a pending job from ever starting, or nothing."""
    reason, names = job["Reason"], job.get("Partition", "").split(",")
    if reason == _NEVER_SATISFIED:
        return "a job that it depends on has ended in another way"
    if "," in job.get("FedViableSiblings", ""):  # another cluster may take it
        return ""
    if _OF_ONE_JOB.fullmatch(reason):
        has_choice = len(names) > 1 or "," in job.get("QOS", "")
        return "" if has_choice else f"it is outside a limit on single jobs ({reason})"
    known = {it.get("PartitionName"): it for it in partitions}
    excesses = [_excess(job, known[name]) if name in known else "" for name in names]
    return "; ".join(excesses) if all(excesses) and _OF_PARTITION.fullmatch(reason) else ""


def _excess(job: Fields, partition: Fields) -> str:
    """What the job asks for, and the partition lacks even with all of its nodes up."""
    name = f"the partition {partition['PartitionName']}"
    if partition.get("State") != "UP":  # that alone may be the reason
        return ""
    if job.get("QOS", "(null)") != "(null)":  # whose flags may lift the partition's limits
        is_late = job["Reason"] == "PartitionTimeLimit"
        lifted = ("MaxNodes", "MinNodes", *(() if is_late else ("MaxTime",)))
        partition = {key: value for key, value in partition.items() if key not in lifted}
    for asked, unit, limit, verb in (
        ("NumCPUs", "CPUs", "TotalCPUs", "has"),
        ("NumNodes", "nodes", "TotalNodes", "has"),
        ("NumNodes", "nodes", "MaxNodes", "allows"),
    ):
        least, most = job.get(asked, "").partition("-")[0], partition.get(limit, "")
        if least.isdecimal() and most.isdecimal() and int(least) > int(most):
            return f"it needs {least} {unit}, and {name} {verb} {most}"
    least, most = partition.get("MinNodes", ""), job.get("NumNodes", "").partition("-")[2]
    if least.isdecimal() and most.isdecimal() and int(least) > int(most):
        return f"{name} takes only jobs of {least} nodes or more"
    seconds = _seconds(job.get("TimeMin", "")) or _seconds(job.get("TimeLimit", ""))
    if 0 < (longest := _seconds(partition.get("MaxTime", ""))) < seconds:
        return f"it needs {format_duration(seconds)}, and {name} allows {format_duration(longest)}"
    return ""


def _seconds(text: str) -> int:
    """0 for no limit, or none that is stated."""
    with ignored(UsageError):
        return parse_time_limit(text) or 0
    return 0


def _fields(text: str) -> dict[str, str]:
    """Of two with one name the first counts, as a user's own text comes after Slurm's."""
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", text)))
