"""Slurm's variables: what they say of the present job, and which must not reach another."""

import os
from collections.abc import Mapping

from ...model.errors import UsageError
from ...model.host_counts import parse_counts
from ...system.processes import unmarked_environment

Variables = Mapping[str, str]
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
# A script in a VM gets none of the host's environment, and would be lost without these.
_FOR_GUESTS = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT")
_SPECIAL_STEPS = 0xFFFFFFF0  # such as the interactive one


def job_id(env: Variables) -> str | None:
    if not env.get("SLURM_JOB_ID"):
        return None
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def present_cluster() -> str | None:
    return os.environ.get("SLURM_CLUSTER_NAME") if job_id(os.environ) else None


def refuse_heterogeneous(env: Variables) -> None:
    if "SLURM_HET_SIZE" in env:
        raise UsageError(f"job {job_id(env)} is a heterogeneous job, where vclust does not run.")


def task_counts(env: Variables) -> list[int]:
    """The job's count of tasks on each host. Within a step, Slurm gives only the step's."""
    step = env.get("SLURM_STEP_ID", "")
    in_step = step.isdigit() and int(step) < _SPECIAL_STEPS
    text = env.get("SLURM_TASKS_PER_NODE")
    return parse_counts(text) if text and not in_step else []


def for_guests(env: Variables) -> dict[str, str]:
    return {name: env[name] for name in _FOR_GUESTS if name in env}


def for_submission() -> dict[str, str]:
    """The environment for sbatch or salloc, without the shape of any job that this is in."""
    env = {
        k: v
        for k, v in unmarked_environment().items()
        if not k.startswith("VCLUST_JOB_") or k == "VCLUST_JOB_DIR"
    }
    if job_id(env):
        kept = (*_CONNECTION, "SLURM_CLUSTERS")
        env = {k: v for k, v in env.items() if not k.startswith("SLURM") or k in kept}
    return {k: v for k, v in env.items() if k != "SBATCH_WAIT"}


def for_step(job: Variables) -> dict[str, str]:
    """The environment for the agents' srun, without the options for the user's own steps."""
    env, kept = unmarked_environment() | dict(job), (*_CONNECTION, "SLURM_WORKING_CLUSTER")
    return {k: v for k, v in env.items() if not k.startswith(("SLURM", "SRUN_")) or k in kept}
