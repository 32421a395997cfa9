"""Slurm's variables: what they say of the present job, and which must not reach another."""

import base64
import os
import re
from collections.abc import Mapping, Sequence

from ...model.errors import UsageError
from ...model.hosts.counts import parse_counts
from ...system.processes import unmarked_environment
from .host_lists import format_counts

Variables = Mapping[str, str]
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# Every command in a rank gets these.
_FOR_GUESTS = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT")
# Only a script gets these. The older names, such as SLURM_NODELIST, would have MPI call srun.
_DESCRIBING = re.compile(r"SLURM_((JOB|ARRAY|SUBMIT)_\w+|CLUSTER_NAME|NTASKS|CPUS_PER_TASK)")
_FOR_SRUN = ("SLURM_WORKING_CLUSTER", "SLURM_NODE_ALIASES")
_SPECIAL_STEPS = 0xFFFFFFF0  # such as the interactive one


def job_id(env: Variables) -> str | None:
    if not env.get("SLURM_JOB_ID"):
        return None
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def present_cluster() -> str | None:
    return os.environ.get("SLURM_CLUSTER_NAME") if job_id(os.environ) else None


def is_on_a_node() -> bool:
    """Whether this process was started by Slurm, so that its commands ask the job's cluster."""
    return "SLURMD_NODENAME" in os.environ or "SLURM_WORKING_CLUSTER" not in os.environ


def named_clusters() -> list[str]:
    return [name for name in os.environ.get("SLURM_CLUSTERS", "").split(",") if name]


def read_original(fd: int) -> dict[str, str]:
    """The environment that Slurm gave a batch script, which has written it to `fd` in base64."""
    with open(fd, "rb") as file:
        return parse_variables(base64.b64decode(file.read()))


def parse_variables(text: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in text.split(b"\0"))
    return {name: value for name, _, value in pairs if name}


def refuse_heterogeneous(env: Variables) -> None:
    if "SLURM_HET_SIZE" in env:
        raise UsageError(f"job {job_id(env)} is a heterogeneous job, where vclust does not run.")


def task_counts(env: Variables) -> list[int]:
    """The job's count of tasks on each host. Within a step, Slurm gives only the step's."""
    step = env.get("SLURM_STEP_ID", "")
    in_step = step.isdigit() and int(step) < _SPECIAL_STEPS
    text = env.get("SLURM_TASKS_PER_NODE")
    return parse_counts(text) if text and not in_step else []


def most_tasks(env: Variables) -> int:
    """The job's --ntasks-per-node, or 0."""
    text = env.get("SLURM_NTASKS_PER_NODE", "")
    return int(text) if text.isdecimal() else 0


def with_task_for_each_rank(env: Variables, counts: Sequence[int], most: int) -> dict[str, str]:
    """The variables of a job with that many tasks on each host, and that --ntasks-per-node or 0."""
    result = {**env, "SLURM_TASKS_PER_NODE": format_counts(counts)}
    result["SLURM_NTASKS"] = result["SLURM_NPROCS"] = str(sum(counts))
    result.pop("SLURM_NTASKS_PER_NODE", None)
    return result | ({"SLURM_NTASKS_PER_NODE": str(most)} if most else {})


def with_cpus_per_task(env: Variables, cpus: int) -> dict[str, str]:
    """Newer releases of Slurm have two variables for it, and srun refuses them if they differ."""
    result = {**env, "SLURM_CPUS_PER_TASK": str(cpus)}
    if each := env.get("SLURM_TRES_PER_TASK"):
        result["SLURM_TRES_PER_TASK"] = re.sub(r"(?<=\bcpu[:=])[0-9]+", str(cpus), each)
    return result


def for_guests(env: Variables) -> dict[str, str]:
    return {name: env[name] for name in _FOR_GUESTS if name in env}


def description(env: Variables) -> dict[str, str]:
    return {name: value for name, value in env.items() if _DESCRIBING.fullmatch(name)}


def for_trial(program: str) -> dict[str, str]:
    """The environment in which sbatch understands a request as `program` would."""
    env, own = for_submission(), f"{program.upper()}_"
    options = {f"SBATCH_{k.removeprefix(own)}": v for k, v in env.items() if k.startswith(own)}
    return {k: v for k, v in env.items() if not k.startswith("SBATCH_")} | options


def for_submission() -> dict[str, str]:
    """The environment for sbatch or salloc, without the shape of any job that this is in."""
    env = {
        k: v
        for k, v in unmarked_environment().items()
        if not k.startswith("VCLUST_JOB_") or k == "VCLUST_JOB_DIR"
    }
    if env.get("LC_CTYPE") == "C.UTF-8":  # Python sets this for itself where no locale is
        import psutil

        env.pop("LC_CTYPE")
        env |= {k: v for k, v in psutil.Process().environ().items() if k == "LC_CTYPE"}
    if job_id(env):
        kept = (*_CONNECTION, "SLURM_CLUSTERS")
        env = {k: v for k, v in env.items() if not k.startswith("SLURM") or k in kept}
    return {k: v for k, v in env.items() if k != "SBATCH_WAIT"}


def for_step(job: Variables) -> dict[str, str]:
    """The environment for the agents' srun, without the options for the user's own steps."""
    env, kept = unmarked_environment() | dict(job), (*_CONNECTION, *_FOR_SRUN)
    return {k: v for k, v in env.items() if not k.startswith(("SLURM", "SRUN_")) or k in kept}
