"""Which VM has the disk of each named volume. It serves the volume to the others that use it."""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter

from ..errors import UsageError
from .project import Project, StackService, VolumeMount


def named_volumes(service: StackService) -> list[VolumeMount]:
    return [it for it in service.mounts if isinstance(it, VolumeMount) and it.volume]


def writes(service: StackService, volume: str) -> bool:
    return any(it.volume == volume and not it.read_only for it in named_volumes(service))


def ranks_of(project: Project) -> Iterator[tuple[int, StackService]]:
    return enumerate(it for it in project.services for _ in range(it.replicas))


def users_of(project: Project, volume: str) -> dict[int, StackService]:
    return {
        rank: service
        for rank, service in ranks_of(project)
        if any(it.volume == volume for it in named_volumes(service))
    }


def owners(project: Project) -> dict[str, int]:
    """The rank that has each volume: if it can be, the writer that starts first."""
    found: dict[str, int] = {}
    depths = _depths(project)
    for mount in (it for service in project.services for it in named_volumes(service)):
        if mount.volume not in found:
            found[mount.volume] = _owner(mount, users_of(project, mount.volume), depths)
    return found


def _depths(project: Project) -> dict[str, int]:
    """For each service, the length of the longest chain of services that it waits for."""
    needs = {it.name: [need.service for need in it.depends_on] for it in project.services}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        depths[name] = max((depths[other] + 1 for other in needs[name]), default=0)
    return depths


def _owner(mount: VolumeMount, users: dict[int, StackService], depths: Mapping[str, int]) -> int:
    networks = {it.name: {joined.network for joined in it.networks} for it in users.values()}

    def drawbacks(rank: int) -> tuple[bool, int]:
        return not writes(users[rank], mount.volume), depths[users[rank].name]

    for rank in sorted(users, key=drawbacks):
        if len(users) == 1 or all(networks[users[rank].name] & it for it in networks.values()):
            return rank
    raise UsageError(
        f"{mount.place}: {', '.join(networks)} use the volume {mount.volume}, and have no network "
        "to share it over.",
        "Put them on one.",
    )
