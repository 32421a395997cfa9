"""Runs Slurm's commands, one call each. A failure never reads as "there is no such job"."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...jobs.record import Job
from ...model.errors import (
    Denied,
    SchedulerAway,
    Unreachable,
    UsageError,
    VclustError,
    os_errors_as,
)
from ...system import spawn
from ...system.debug_log import ignored
from .holding import Holding, parse_holding

NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Zero Bytes|Connection re|Transport endpoint|in standby mode", re.I
)
_NO_STEP = re.compile(r"Job step \S+ not found")
_COMMAND_SECONDS = 120
_MOST_NAMED = 1000  # hosts in one argument, whose length is limited
# Variables that would filter or reshape an answer.
_SHAPING = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")
_COLUMNS = "JobArrayID:|,State:|,StartTime:|,EndTime:|,RestartCnt:|,SubmitTime:|,Reason:|,Command:|"
_ROW = re.compile(r"([0-9_+]+)\|([A-Z_]+)\|([^|]*)\|([^|]*)\|([0-9]+)\|([^|]*)\|([^|]*)\|(.*)")


class Row(NamedTuple):
    """A job as squeue lists it."""

    id: str
    state: str
    started_at: int | None
    ended_at: int | None
    restarts: int
    reason: str
    command: str
    submitted_at: int | None = None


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
        return SchedulerAway(f"cannot reach Slurm{said(errors)}")
    return UsageError(f"{program} refused the job{said(errors)}")


class Slurm:
    """The controller of this host's Slurm cluster, or of the one that is named."""

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = [f"--clusters={cluster}"] if cluster else []

    def ask(self, command: str, *arguments: str) -> str:
        """Return a command's output, which is empty if Slurm knows no such job."""
        program, *words = command.split()
        status, output, errors = call([program, *self._cluster, *words, *arguments])
        if "Invalid job id specified" in errors or _NO_STEP.match(output):
            return ""
        if status or NO_ANSWER.search(errors) or ("error" in errors and not output):
            raise SchedulerAway(f"{program} got no answer from Slurm{said(errors or output)}")
        return output

    def queue(self, job_id: str | None = None) -> list[Row]:
        """List one job, with its tasks if it is an array, or all of this user's. Ended ones too."""
        which = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
        rows = self._rows(which)
        if any(row.state == "REVOKED" for row in rows):  # a sibling in a federation has taken it
            rows = self._rows(which, "--federation")
        taken = {row.id for row in rows if row.state != "REVOKED"}
        return [row for row in rows if row.state != "REVOKED" or row.id not in taken]

    def _rows(self, *options: str) -> list[Row]:
        text = self.ask("squeue --noheader --all --array --states=all", *options, "-O", _COLUMNS)
        return [
            Row(m[1], m[2], _time(m[3]), _time(m[4]), int(m[5]), m[7], m[8], _time(m[6]))
            for m in filter(None, map(_ROW.fullmatch, text.split("\n")))
        ]

    def visible_jobs(self) -> set[str]:
        """The numbers of all jobs that this user may see."""
        return set(self.ask("squeue --noheader --all --states=all --format=%A").split())

    def steps(self, job_id: str) -> dict[str, str]:
        """The names of a job's steps, by id. squeue omits those that a job's own node manages."""
        text = self.ask("scontrol --oneliner show step", job_id)
        return dict(re.findall(r"^StepId=(\S+\.[0-9]+) .*? Name=(\S*)", text, re.M))

    def step_of(self, job: Job) -> str | None:
        """The id of the step that has a cluster's node agents."""
        steps = self.steps(job.scheduler.number or job.id)
        return next((step for step, name in steps.items() if name == step_name(job)), None)

    def completing(self, job_id: str) -> str:
        """The hosts that have yet to report the job's end."""
        which = "squeue --noheader --all --states=completing"
        return ",".join(self.ask(which, f"--jobs={job_id}", "-o", "%N").split())

    def cancel(self, *arguments: str) -> None:
        status, _, errors = call(["scancel", *self._cluster, *arguments])
        if status and not re.search("already completing|Invalid job id", errors):
            raise SchedulerAway(f"scancel failed{said(errors)}")

    def requeue(self, job_id: str, only_if_running: bool) -> None:
        """Raise Denied if the job may not be requeued."""
        words = ["requeue", *(["Incomplete"] if only_if_running else []), job_id]
        status, output, errors = call(["scontrol", *self._cluster, *words])
        if NO_ANSWER.search(errors):
            raise SchedulerAway(f"cannot reach Slurm{said(errors)}")
        if status:
            raise Denied(f"scontrol requeue failed{said(errors or output)}")

    def holding(self, job_id: str, by_host: bool = False) -> Holding | None:
        """What a job holds.

        `by_host` must not be asked where nodes are private: scontrol then fails, or crashes.
        """
        text = self.ask("scontrol --details show job" if by_host else "scontrol show job", job_id)
        # The id of an array's last task is also that of the whole.
        records = re.split(r"^(?=JobId=)", text, flags=re.M)
        own = next((r for r in records if r.startswith(f"JobId={job_id} ")), None)
        return parse_holding(own) if own else None

    def memory_per_cpu(self, partition: str) -> int | None:
        """A partition's limit on the MiB for each CPU: 0 if it has another, None if it has none."""
        with ignored(Unreachable):  # partitions may be private
            text = self.ask("scontrol --oneliner show partition", partition)
            if found := re.search(r" MaxMemPer(CPU|Node)=([0-9]+)", text):
                return int(found[2]) if found[1] == "CPU" else 0
        return None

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
