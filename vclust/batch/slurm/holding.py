"""What a job holds, as `scontrol show job` and the job's variables tell it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...model.hosts.counts import parse_counts
from ...model.units import parse_numbers, parse_size, parse_time_limit
from ..scheduled.placement import Share
from .environment import task_counts
from .host_lists import parse_hosts

_LIVE = ("RUNNING", "CONFIGURING", "SIGNALING", "RESIZING", "STOPPED", "SUSPENDED")
_GPUS = r"\bgpu(?::[^:=,(\s]+)?[:=]([0-9]+)\b"  # with or without a type


class Holding(NamedTuple):
    state: str
    is_preparing: bool  # its hosts are booting, or running the prolog
    submitted_at: int
    time_limit: int | None
    seconds_left: int | None
    gpus_per_task: int
    text: str
    restarts: int = 0  # it counts a requeue from the moment that it is ordered
    is_preempted: bool = False

    @property
    def gpus_per_job(self) -> int:
        """From --gpus, with which its hosts can have different numbers of them."""
        return _gpus_in(_field(self.text, "TresPerJob"))

    @property
    def is_live(self) -> bool:
        """Whether the job has its hosts, and Slurm is not ending it."""
        return self.state in _LIVE

    @property
    def is_late(self) -> bool:
        """Whether the job has reached its time limit."""
        return self.seconds_left is not None and self.seconds_left <= 0

    @property
    def is_oversubscribed(self) -> bool:
        """Whether Slurm may give its CPUs to other jobs too."""
        return _field(self.text, "OverSubscribe") == "YES"


def _field(text: str, name: str) -> str:
    found = re.search(rf"(?:^| ){name}=(\S+)", text, re.M)
    return found[1] if found else ""


def _gpus_in(text: str) -> int:
    return sum(map(int, re.findall(_GPUS, text)))


def parse_holding(text: str) -> Holding:
    text = text.partition("\n")[2]  # the first line has the job's name, which can be any text
    state, submitted = _field(text, "JobState") or "UNKNOWN", _field(text, "SubmitTime")
    times = re.search(r"^ +RunTime=([0-9:-]+) TimeLimit=([0-9:-]+)", text, re.M)
    limit = parse_time_limit(times[2]) if times else None
    return Holding(
        state=state,
        is_preparing=state == "CONFIGURING" or _field(text, "Reason") == "Prolog",
        submitted_at=int(submitted) if submitted.isdigit() else 0,
        time_limit=limit,
        seconds_left=limit - (parse_time_limit(times[1]) or 0) if times and limit else None,
        gpus_per_task=_gpus_in(_field(text, "TresPerTask")),
        text=text,
        restarts=int(restarts) if (restarts := _field(text, "Restarts")).isdigit() else 0,
        is_preempted=_field(text, "PreemptTime").isdigit(),
    )


def shares_of(holding: Holding, env: Mapping[str, str]) -> dict[str, Share]:
    """The job's part of each host, in the order of its tasks. scontrol sorts hosts by name."""
    lines = re.findall(r"^ +Nodes=(\S+) CPU_IDs=([0-9,-]+) Mem=([0-9]+)(.*)", holding.text, re.M)
    shares = {
        host: Share(parse_numbers(cpus, 1 << 16), int(memory), _gpus_in(gres))
        for hosts, cpus, memory, gres in lines
        for host in parse_hosts(hosts)
    }
    listed = env.get("SLURM_JOB_NODELIST")
    order = parse_hosts(listed) if listed else []
    if not shares and order and env.get("SLURM_JOB_CPUS_PER_NODE"):
        cpus = parse_counts(env["SLURM_JOB_CPUS_PER_NODE"])
        return _from_totals(holding, order, cpus, task_counts(env))
    return {host: shares[host] for host in (*order, *shares) if host in shares}


def gres_counts(holding: Holding, name: str) -> dict[str, int]:
    """How many of a GRES the job has on each host. Empty where nodes are private."""
    lines = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)", holding.text, re.M)
    pattern = rf"(?:^|,){name}(?::[^:,(]+)?:([0-9]+)\("
    return {
        host: sum(map(int, re.findall(pattern, gres)))
        for hosts, gres in lines
        for host in parse_hosts(hosts)
    }


def _from_totals(
    holding: Holding, hosts: list[str], cpus: list[int], tasks: list[int]
) -> dict[str, Share]:
    """The shares where nodes are private. Which CPUs are the job's is not known there."""

    def size(text: str) -> int:
        return parse_size(text) if text else 0

    text = holding.text
    each = size(_field(text, "MinMemoryNode"))
    total = re.search(r"^ +(?:Alloc)?TRES=\S*\bmem=([0-9.]+[KMGT]?)", text, re.M)
    memory = [each or size(total[1] if total else "") * count // sum(cpus) for count in cpus]
    tasks = tasks or [count // int(_field(text, "CPUs/Task") or 1) for count in cpus]
    shares = map(Share, map(range, cpus), memory, (holding.gpus_per_task * it for it in tasks))
    return dict(zip(hosts, shares, strict=False))
