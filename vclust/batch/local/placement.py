"""Fits a request to this machine."""

from ...model.errors import UsageError
from ...model.hosts import cores
from ...model.hosts.cores import Demand
from ...model.hosts.placement import Placement, Slot
from ...model.request import Request
from ...model.units import format_size
from ...system.machine import resources, topology

_OWN_MEMORY = 256  # MiB, for the launcher, the node agent and the job's command
_MAX_SIZES = 4096  # in a request to the helper


def demand_of(request: Request, vm_count: int, may_wait: bool) -> Demand:
    sizes = tuple(map(request.cpus_of, request.templates()))
    each = sizes if len(set(sizes)) > 1 and len(sizes) <= _MAX_SIZES else request.most_cpus
    return Demand(vm_count, each, request.core_set, request.exclusive, may_wait)


def place(request: Request, host: str, promised: int) -> Placement:
    """Place the ranks on this host. They get their cores when the job is registered.

    `promised` is the MiB of the user's other jobs, whose VMs may not have touched it yet.
    """
    templates = request.templates()
    if whole := next((template for template in templates if template.full_node), None):
        raise UsageError(
            f"the template {whole.name} has `full-node`, which needs Slurm.",
            "Here, set `cpus` and `memory`.",
        )
    needed = sum(request.memory(template) + template.overhead for template in templates)
    available = resources.available_memory(promised)
    if needed > available:
        raise UsageError(
            f"{request.definition} needs {format_size(needed)} of memory, overheads included, and "
            f"{format_size(available)} is available.",
            "Ask for fewer VMs, or less with --mem-per-cpu.",
        )
    return Placement(
        Slot(template.name, host, request.cpus_of(template), request.memory(template), ())
        for template in templates
    )


def check_cores(demand: Demand) -> None:
    cores.candidates(topology.cores(resources.allowed_cpus()), demand)


def memory_limit(request: Request, placement: Placement) -> int | None:
    """The job's MiB, with room for a warm image. None if a host rank has no stated size."""
    sizes = [slot.memory for slot in placement.slots]
    overheads = sum(template.overhead for template in request.templates())
    shared = max((slot.memory for slot in placement.slots if slot.is_vm), default=0)
    return sum(sizes) + overheads + shared + _OWN_MEMORY if all(sizes) else None
