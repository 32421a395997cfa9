"""Places a request's ranks in what a Slurm job holds."""

from contextlib import suppress
from typing import NamedTuple

from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.placement import Placement
from ...model.request import Request
from ..scheduled.packing import UNLIMITED
from ..scheduled.placement import Share, first_hosts, hosts_in, in_blocks, is_packed, place
from ..scheduled.submission import Cancelled
from . import environment
from .holding import Holding, shares_of
from .jobs import SlurmJobs


class Fit(NamedTuple):
    holding: Holding
    shares: dict[str, Share]  # of all the job's hosts, in Slurm's order
    placement: Placement


def fit(manager: SlurmJobs, request: Request, env: environment.Variables, job: Job) -> Fit:
    """Ask Slurm what the job holds. Its variables do not say how much memory that is."""
    environment.refuse_heterogeneous(env)
    notes = job.scheduler
    by_host = not manager.configuration_of(notes.cluster).hides_nodes
    holding = manager.slurm(notes.cluster).holding(env["SLURM_JOB_ID"], by_host)
    if holding and holding.state in ("COMPLETING", "CANCELLED") and not notes.is_borrowed:
        raise Cancelled(f"job {job.label} has ended: it was cancelled.")
    if not holding or not holding.is_live or not (shares := shares_of(holding, env)):
        raise UsageError(
            f"SLURM_JOB_ID names job {job.id}, which is not running.",
            "Leave that job's shell, or unset the variable.",
        )
    tasks = environment.task_counts(env)
    tasks = tasks if len(tasks) == len(shares) else []
    used = first_hosts(request, shares, job.id) if notes.is_borrowed else shares
    room = sum(len(share.cpus) // request.most_cpus for share in used.values())
    is_overcommitted = not notes.is_borrowed and room < sum(tasks) == job.vm_count
    hosts = in_blocks(tasks)
    if is_packed(request) or not is_overcommitted:
        # Slurm's counts can be more than a host holds, as when it has raised the CPUs of a task.
        with suppress(*([UsageError] if is_overcommitted else [])):
            most = environment.most_tasks(env) or UNLIMITED
            hosts = hosts_in(request, list(used.values()), tasks, holding.gpus_per_task, most)
    return Fit(holding, shares, place(request, used, hosts))
