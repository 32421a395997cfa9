"""Chooses the options that get a job the memory of its VMs, and no more.

Slurm multiplies `--mem-per-cpu` by the CPUs that it grants, which can be a whole core or a whole
node for one task. `--mem` is exact, but must know how many VMs a host will have. Which of them fits
depends on nodes, limits and plugins that a user may not even see, so Slurm itself is asked.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....model.request import Request
from ....model.scheduler_options import Option, number_of, value_of
from ...scheduled.placement import memory_for

# With these, Slurm's own count of tasks on a host decides what the job gets there.
BY_TASK = (
    "gpus-per-task",
    "ntasks-per-core",
    "ntasks-per-gpu",
    "ntasks-per-socket",
    "overcommit",
    "tres-per-task",
    "cpus-per-gpu",
)
_SPARE_CPUS = 1 / 8  # that may be charged, to leave Slurm free in its choice of hosts
_MOST_MEMORY = 1 << 25  # MiB of one host


class Grant(NamedTuple):
    """What Slurm would give a job."""

    cpus: int
    hosts: int
    # The most MiB for each CPU, or 0. Slurm adds CPUs to keep to it, though not in a trial.
    limit: int = 0

    def cpus_for(self, memory: int) -> int:
        return -(-memory // self.limit) if self.limit else 1


Trial = Callable[[list[Option]], Grant | None]  # None: Slurm would refuse the job


def choose(request: Request, stated: Sequence[Option], try_out: Trial) -> list[Option]:
    """Choose the options for memory.

    `stated` are the job's other options, which `try_out` adds to those that it is given.
    """
    count, per_cpu = len(request.templates()), [Option("mem-per-cpu", f"{_per_cpu(request)}M")]
    if is_exact_per_cpu(request, try_out):
        return per_cpu
    if count == 1:
        return _for_each_host(request, 1)
    if (most := value_of(stated, "ntasks-per-node") or "").isdecimal():
        return _for_each_host(request, int(most))
    fewest = try_out(_for_each_host(request, 1))
    # With four threads a core, Slurm 24.11 can refuse tasks that it does not spread evenly itself.
    if not fewest and (hosts := number_of(stated, "nodes")):
        fewest = Grant(0, hosts)
    # Without one, the cause is not memory, and the real request will name it.
    if fewest:
        # On unlike nodes, Slurm can refuse the CPUs that its limit calls for, and yet add them.
        grants = dict.fromkeys((fewest, fewest._replace(limit=0)))
        spreads = (options for it in grants for options in _spreads(request, stated, it))
        return next(filter(try_out, spreads), per_cpu)
    return per_cpu


def is_exact_per_cpu(request: Request, try_out: Trial) -> bool:
    """Whether `--mem-per-cpu` gets each task the largest VM's size, and hardly more."""
    size, cpus = _per_cpu(request), len(request.templates()) * request.most_cpus
    grant = try_out([Option("mem-per-cpu", f"{size}M")])
    return bool(grant and grant.cpus <= cpus * (1 + _SPARE_CPUS) and grant.cpus_for(size) == 1)


def same_on_each(hosts: int, cpus: int, task_cpus: int = 1) -> list[Option]:
    """Ask for that many CPUs on each host as tasks, even if those are more than the VMs.

    `--mincpus` alone gets none from Slurm 24.11. Without it, 22.05 can refuse for `MaxMemPerCPU`.
    """
    tasks = -(-cpus // task_cpus)
    counts = {"nodes": hosts, "ntasks": hosts * tasks, "ntasks-per-node": tasks, "mincpus": cpus}
    return [Option(name, str(count)) for name, count in counts.items()]


def _per_cpu(request: Request) -> int:
    return -(-memory_for(request, 1) // request.most_cpus)


def whole_host(request: Request, try_out: Trial) -> list[Option]:
    """All of a host's memory, or as much as a limit such as MaxMemPerCPU allows."""
    sizes = range(memory_for(request, 1), _MOST_MEMORY, 64)

    def is_refused(size: int) -> bool:
        grant = try_out([Option("mem", f"{size}M")])
        return not grant or grant.cpus_for(size) > grant.cpus // grant.hosts

    whole = try_out(everything := [Option("mem", "0")])
    if (whole and not whole.limit) or is_refused(sizes[0]):
        return everything
    return [Option("mem", f"{sizes[bisect_left(sizes, True, key=is_refused) - 1]}M")]


def _for_each_host(request: Request, ranks: int) -> list[Option]:
    return [Option("mem", f"{memory_for(request, ranks)}M")]


def _spreads(request: Request, stated: Sequence[Option], fewest: Grant) -> Iterator[list[Option]]:
    """The options for an even spread over more and more hosts, as far as -N allows."""
    count, nodes, last = len(request.templates()), value_of(stated, "nodes"), 0
    bound = re.fullmatch(r"(?:[0-9]+-)?([0-9]+)", nodes or str(count))
    for hosts in range(fewest.hosts, min(int(bound[1]) if bound else fewest.hosts, count) + 1):
        if (ranks := -(-count // hosts)) != last:
            last, memory = ranks, memory_for(request, ranks)
            cpus = max(ranks * request.most_cpus, fewest.cpus_for(memory))
            # Or Slurm could give one host most of the CPUs.
            even = same_on_each(hosts, cpus, request.most_cpus)
            if any(option.name in BY_TASK for option in stated):  # a spare task would cost more
                even = [Option("nodes", str(hosts)), Option("mincpus", str(cpus))]
            yield [*even, Option("mem", f"{memory}M")]
