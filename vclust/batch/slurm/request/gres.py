"""Chooses the options that get a job's VMs their PCI devices.

Slurm counts GRES by the host, so the number of VMs on a host must be settled with them.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from ....config.site_networks import Pool
from ....model.request import Request
from ....model.scheduler_options import Option

_FOR_GPUS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "ntasks-per-gpu")
_MOST_TRIALS = 8


def choices(
    request: Request, pools: Mapping[str, Pool], value: Callable[[str], str | None]
) -> Iterator[list[Option]]:
    """The options for fewer and fewer ranks on a host. `value` gives those that the job has.

    There are none if those ask for each kind already.
    """
    stated = [it for it in (value("gres") or "").split(",") if it and it.lower() != "none"]
    named = {*re.split("[:/=,]", ",".join([*stated, value("tres-per-task") or ""]))}
    named |= {"gpu"} if any(map(value, _FOR_GPUS)) else set()
    if not (missing := {kind: pool for kind, pool in pools.items() if kind not in named}):
        return
    templates = request.templates()
    vm_count = sum(template.is_vm for template in templates)
    room = min(len(pool.addresses) // pool.count for pool in pools.values())
    for ranks in _ranks_on_a_host(
        len(templates), room if vm_count > room else len(templates), value
    ):
        wanted = (f"{kind}:{pool.count * min(ranks, vm_count)}" for kind, pool in missing.items())
        options = [Option("gres", ",".join([*stated, *wanted]))]
        options += [] if value("ntasks-per-node") else [Option("ntasks-per-node", str(ranks))]
        options += [] if value("nodes") else [Option("nodes", str(-(-len(templates) // ranks)))]
        yield options


def _ranks_on_a_host(count: int, room: int, value: Callable[[str], str | None]) -> list[int]:
    """Unless the job's options settle it, numbers that leave no device unused."""
    if re.fullmatch("[1-9][0-9]{0,8}", most := value("ntasks-per-node") or ""):
        return [min(int(most), count)]
    if fewest_hosts := re.match("[1-9][0-9]{0,8}", value("nodes") or ""):
        return [-(-count // int(fewest_hosts[0]))]
    return [*[n for n in range(min(room, count), 1, -1) if count % n == 0][:_MOST_TRIALS], 1]
