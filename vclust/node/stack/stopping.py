"""Stops a host's services in order, also when no launcher has done so."""

import asyncio
import time
from collections.abc import Mapping

from ...model.stack import volumes
from ...model.stack.project import Project
from ...model.stack.startup import Startup
from ..rank import Rank


async def stop_services(project: Project, ranks: Mapping[int, Rank], is_in_step: bool) -> None:
    """Unless all hosts `is_in_step`, wait for the others' use of the volumes that this one has."""
    begun, startup = time.monotonic(), Startup(project)
    for group in startup.stop_order():
        services = (ranks[number].own_service for number in group if number in ranks)
        await asyncio.gather(*(it.stop() for it in services if it))
    if is_in_step:
        return
    served = (name for name, owner in volumes.owners(project).items() if owner in ranks)
    users = {rank for name in served for rank in volumes.users_of(project, name)} - ranks.keys()
    if users:
        longest = max(startup.services[rank].stop_grace for rank in users)
        await asyncio.sleep(begun + longest - time.monotonic())
