"""Runs Slurm's commands, one call each. A failure never reads as "there is no such job"."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from msgspec import Struct

from ...config.settings import Settings
from ...jobs.record import Job
from ...model.errors import Unreachable, UsageError, VclustError, os_errors_as
from ...model.units import parse_numbers, parse_time_limit
from ...system import spawn
from ...system.debug_log import ignored
from ...system.files import digest
from ...system.records import read_record, write_record
from ..scheduled.placement import Share
from .host_lists import parse_hosts

NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Zero Bytes|Connection re|Transport endpoint|in standby mode", re.I
)
_COMMAND_SECONDS = 120
_CONFIGURATION_SECONDS = 3600
_MOST_NAMED = 1000  # hosts in one argument, whose length is limited
# Variables that would filter or reshape an answer.
_SHAPING = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")
_COLUMNS = "JobArrayID:|,State:|,StartTime:|,EndTime:|,RestartCnt:|,Reason:|,Command:|"
_ROW = re.compile(r"([0-9_+]+)\|([A-Z_]+)\|([^|]*)\|([^|]*)\|([0-9]+)\|([^|]*)\|(.*)")


class Configuration(NamedTuple):
    cluster: str
    counts_memory: bool


class _CachedConfiguration(Struct):
    time: float
    values: Configuration


class Row(NamedTuple):
    """A job as squeue lists it."""

    id: str
    state: str
    started_at: int | None
    ended_at: int | None
    restarts: int
    reason: str
    command: str


class Holding(NamedTuple):
    """What a job holds, and for how long, as scontrol shows it."""

    state: str
    shares: dict[str, Share]  # in Slurm's order
    time_limit: int | None
    seconds_left: int | None


def step_name(job: Job) -> str:
    return f"vclust-{job.cluster}"


def call(argv: Sequence[str], env: dict[str, str] | None = None) -> tuple[int, str, str]:
    """Run a command, and return its status, output and errors."""
    if env is None:
        env = {k: v for k, v in os.environ.items() if not k.startswith(_SHAPING)}
        env |= {"SLURM_TIME_FORMAT": "%s", "LC_ALL": "C"}
    with starting(argv[0]):
        child = spawn.start(argv, stdout=spawn.PIPE, stderr=spawn.PIPE, env=env, session=True)
    with child:
        try:
            output, errors = child.communicate(timeout=_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            return 1, "", f"{argv[0]} timed out after {_COMMAND_SECONDS} s"
        finally:
            child.kill()
    return child.returncode, os.fsdecode(output), os.fsdecode(errors)


def starting(program: str) -> AbstractContextManager[None]:
    """The block in which to start one of Slurm's programs."""
    hint = "Put it on PATH, or run on this host with --backend local."
    return os_errors_as(UsageError, f"cannot run Slurm's {program}", hint)


def said(errors: str) -> str:
    return spawn.excerpt(os.fsencode(errors))


def refusal(program: str, errors: str) -> VclustError:
    if NO_ANSWER.search(errors):
        return Unreachable(f"cannot reach Slurm{said(errors)}")
    return UsageError(f"{program} refused the job{said(errors)}")


def configuration(settings: Settings) -> Configuration:
    """Slurm's settings, asked for once an hour on each host. Old ones serve while it is away."""
    source = [os.environ.get(name) for name in ("SLURM_CONF", "SLURM_CONF_SERVER")]
    cache = settings.local("probes") / f"slurm-{digest(source)}.json"
    known = read_record(cache, _CachedConfiguration)
    if not known or abs(time.time() - known.time) > _CONFIGURATION_SECONDS:
        try:
            values = dict(re.findall(r"^(\w+) *= (.*)$", Slurm().ask("scontrol show config"), re.M))
            counts = "MEMORY" in values.get("SelectTypeParameters", "").upper()
            found = Configuration(values.get("ClusterName", "slurm"), counts)
            known = _CachedConfiguration(time.time(), found)
            write_record(cache, known, durable=False)
        except Unreachable:
            if not known:
                raise
    return known.values


class Slurm:
    """The controller of this host's Slurm cluster, or of the one that is named."""

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = [f"--clusters={cluster}"] if cluster else []

    def ask(self, command: str, *arguments: str) -> str:
        """Return a command's output, which is empty if Slurm knows no such job."""
        program, *words = command.split()
        status, output, errors = call([program, *self._cluster, *words, *arguments])
        if "Invalid job id specified" in errors:
            return ""
        if status or NO_ANSWER.search(errors) or ("error" in errors and not output):
            raise Unreachable(f"{program} got no answer from Slurm{said(errors or output)}")
        return output

    def queue(self, job_id: str | None = None) -> list[Row]:
        """List one job, with its tasks if it is an array, or all of this user's. Ended ones too."""
        which = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
        text = self.ask("squeue --noheader --all --array --states=all", which, "-O", _COLUMNS)
        return [
            Row(m[1], m[2], _time(m[3]), _time(m[4]), int(m[5]), m[6], m[7])
            for m in filter(None, map(_ROW.fullmatch, text.split("\n")))
        ]

    def steps(self) -> dict[str, str]:
        """The ids of this user's job steps, by name."""
        text = self.ask("squeue --noheader --all --steps", f"--user={os.getuid()}", "-o", "%i %j")
        return {name: step for step, name in re.findall(r"^(\S+) (\S+)$", text, re.M)}

    def completing(self, job_id: str) -> str:
        """The hosts that have yet to report the job's end."""
        which = "squeue --noheader --all --states=completing"
        return ",".join(self.ask(which, f"--jobs={job_id}", "-o", "%N").split())

    def cancel(self, *arguments: str) -> None:
        status, _, errors = call(["scancel", *self._cluster, *arguments])
        if status and not re.search("already completing|Invalid job id", errors):
            raise Unreachable(f"scancel failed{said(errors)}")

    def holding(self, job_id: str) -> Holding | None:
        text = self.ask("scontrol --details show job", job_id)
        # The id of an array's last task is also that of the whole.
        records = re.split(r"^(?=JobId=)", text, flags=re.M)
        own = next((r for r in records if r.startswith(f"JobId={job_id} ")), None)
        return parse_holding(own) if own else None

    def down_among(self, hosts: Sequence[str]) -> list[str]:
        return re.findall(r"^NodeName=(\S+) .*? State=DOWN", self._describe(hosts), re.M)

    def addresses(self, hosts: Sequence[str]) -> dict[str, str]:
        """The hosts' addresses, or none if the site keeps its nodes private."""
        return dict(re.findall(r"^NodeName=(\S+) .*? NodeAddr=(\S+)", self._describe(hosts), re.M))

    def _describe(self, hosts: Sequence[str]) -> str:
        named = [",".join(hosts)] if len(hosts) < _MOST_NAMED else []
        ours = {f"NodeName={host}" for host in hosts}
        with ignored(Unreachable):
            lines = self.ask("scontrol --oneliner show node", *named).split("\n")
            return "\n".join(line for line in lines if line.partition(" ")[0] in ours)
        return ""


def _time(text: str) -> int | None:
    return int(text) if text.isdigit() else None


def parse_holding(text: str) -> Holding:
    state = re.search(r"^ +JobState=(\w+)", text, re.M)
    times = re.search(r"^ +RunTime=([0-9:-]+) TimeLimit=([0-9:-]+)", text, re.M)
    limit = parse_time_limit(times[2]) if times else None
    left = limit - (parse_time_limit(times[1]) or 0) if times and limit else None
    lines = re.findall(r"^ +Nodes=(\S+) CPU_IDs=([0-9,-]+) Mem=([0-9]+)", text, re.M)
    shares = {
        host: Share(parse_numbers(cpus, 1 << 16), int(memory))
        for hosts, cpus, memory in lines
        for host in parse_hosts(hosts)
    }
    if listed := re.search(r"^ +NodeList=(\S+)", text, re.M) if shares else None:
        shares = {host: shares[host] for host in parse_hosts(listed[1]) if host in shares}
    return Holding(state[1] if state else "UNKNOWN", shares, limit, left)
