"""Places a request's ranks in what a Slurm job holds."""

from collections import Counter
from typing import NamedTuple

from ...jobs.record import Job
from ...model.errors import UsageError
from ...model.hosts.placement import Placement
from ...model.request import Request
from ...model.scheduler_options import number_of, parse_options
from ...system.debug_log import ignored
from ..pci_devices import pools_for
from ..scheduled.packing import UNLIMITED
from ..scheduled.placement import Share, first_hosts, hosts_in, in_blocks, is_packed, place
from ..scheduled.submission import Cancelled
from . import environment
from .holding import Holding, gres_counts, shares_of
from .jobs import SlurmJobs


class Fit(NamedTuple):
    holding: Holding
    shares: dict[str, Share]  # of all the job's hosts, in Slurm's order
    placement: Placement
    has_spare_tasks: bool  # beyond one for each VM, to get the same CPUs on each host
    most_ranks: int  # on a host, from the user's --ntasks-per-node; or 0

    def for_scripts(self, env: environment.Variables) -> dict[str, str]:
        """A script, and its srun, expect a task for each VM."""
        if not self.has_spare_tasks:
            return dict(env)
        counts = Counter(slot.host for slot in self.placement.slots)
        each = [counts[host] for host in self.shares]
        return environment.with_task_for_each_rank(env, each, self.most_ranks)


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
    has_spare_tasks = not notes.is_borrowed and sum(tasks) > job.vm_count
    most = _stated_most(manager, request) if has_spare_tasks else environment.most_tasks(env)
    hosts = in_blocks(tasks)
    if is_packed(request) or not is_overcommitted:
        # Slurm's counts can be more than a host holds, as when it has raised the CPUs of a task.
        with ignored(*([UsageError] if is_overcommitted else [])):
            rooms, gpus = list(used.values()), holding.gpus_per_task
            if manager.has_resource_sets and (equipped := _equipped(request, holding, used)):
                rooms, gpus = equipped, 1
            hosts = hosts_in(request, rooms, tasks, gpus, most or UNLIMITED)
    return Fit(holding, shares, place(request, used, hosts), has_spare_tasks, most)


def _equipped(request: Request, holding: Holding, shares: dict[str, Share]) -> list[Share]:
    """The shares, with as many `gpus` as the VMs that each has PCI devices for.

    Empty if those do not decide the placement. Each host's helper refuses a job that has too few.
    """
    if not (pools := pools_for(request)) or not all(it.is_vm for it in request.catalogue):
        return []
    held = [(gres_counts(holding, kind), pool.count) for kind, pool in pools.items()]
    equipped = [
        share._replace(gpus=min(counts.get(host, 0) // each for counts, each in held))
        for host, share in shares.items()
    ]
    return equipped if sum(it.gpus for it in equipped) >= len(request.templates()) else []


def _stated_most(manager: SlurmJobs, request: Request) -> int:
    """The --ntasks-per-node that vclust's own has taken the place of, or 0."""
    words = (*manager.settings.batch.batch_args, *request.directives, *request.scheduler_args)
    return number_of(parse_options(words), "ntasks-per-node")
