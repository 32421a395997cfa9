"""Deals a host's CPUs and GPUs to its ranks, within a scheduler's job."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from ..model.errors import VclustError
from ..model.hosts.cores import Core

# Slurm lists a step's GPUs in these, for the libraries of each maker.
_GPU_LISTS = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
)


def gpus_of(index: int, each: int, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that give a host's `index`th rank `each` GPUs of its own, or else all."""
    lists = {name: env[name].split(",") for name in _GPU_LISTS if name in env}
    if short := [found for found in lists.values() if len(found) < (index + 1) * each]:
        raise VclustError(f"the job has only {len(short[0])} GPUs there, at {each} for each rank.")
    part = slice(index * each, (index + 1) * each if each else None)
    return {name: ",".join(found[part]) for name, found in lists.items()}


def deal(
    machine: Sequence[Core], granted: Sequence[int], sizes: Sequence[int]
) -> tuple[list[tuple[int, ...]], bool]:
    """Each rank's CPUs within a scheduler's job, and whether they have to share them.

    The scheduler counts threads, in the order of their cores. `granted` has its numbers for the
    job's, which matter only if it has not confined the job to them.
    """
    ordered = sorted(machine, key=lambda core: core.node)
    cpus = [cpu for core in ordered for cpu in core.cpus]
    if len(cpus) > len(granted) and max(granted) < len(cpus):
        cpus = [cpus[number] for number in granted]
    if len(cpus) < sum(sizes):
        return [tuple(sorted(cpus))] * len(sizes), True
    threads = max(len(core.cpus) for core in machine)
    whole = [-(-it // threads) * threads for it in sizes]  # so that no two VMs share a core
    bounds = accumulate(whole if len(cpus) >= sum(whole) else sizes, initial=0)
    return [tuple(sorted(cpus[start:end])) for start, end in pairwise(bounds)], False
