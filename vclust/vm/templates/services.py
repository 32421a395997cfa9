"""The templates and the specs that the services of a Compose file stand for."""

from msgspec.structs import replace

from ...config.settings import Settings
from ...config.templates import Value
from ...guest.setup.mounts import HIDDEN
from ...model.definition import BUILT_IN
from ...model.errors import UsageError
from ...model.report import blamed_on
from ...model.request import MAX_MOUNTS, Mount, Request
from ...model.stack import volumes
from ...model.stack.project import Bind, Project, StackService
from ..boot.cloud_init import CloudInitBoot
from ..devices import AnyDevice, Drive, Share, ShareKind, SpareRoot
from ..spec import CLUSTER_DIR, RANK, VmSpec

# Docker sets no limit, so images count on more than a container VM has by default.
DEFAULT_MEMORY = 1024  # MiB


def linked_file(number: int, bind: Bind) -> Mount:
    """The share that has the single file of a service's mount with that number."""
    return Mount(f"{CLUSTER_DIR}/files/{RANK}-{number}", f"{HIDDEN}/links/{number}", bind.read_only)


def values_of(request: Request, service: StackService, base: dict[str, Value]) -> dict[str, Value]:
    """`base` are the values of its template, if it has one."""
    assert request.stack
    file, _, line = service.place.rpartition(":")
    internal = {it.name for it in request.stack.networks if it.is_internal}
    own: dict[str, object] = {"networks": [it.network for it in service.networks]}
    if not service.template:
        own |= {"image": service.image, "memory": str(DEFAULT_MEMORY)}
    if all(it.network in internal for it in service.networks):
        own["nat"] = "no"
    cpus = service.cpus or (request.cpus if "cpus" in request.stated else 0)
    if cpus:
        own["cpus"] = str(cpus)
    if service.memory:
        own["memory"] = str(max(service.memory, BUILT_IN["tiny"].least_memory))
    elif service.cpus and request.memory_per_cpu:
        own["memory"] = str(cpus * request.memory_per_cpu)
    return base | {key: Value(it, service.name, file, int(line or 0)) for key, it in own.items()}


def with_directories(request: Request, service: StackService) -> Request:
    binds = (it for it in service.mounts if isinstance(it, Bind) and it.way == "share")
    mounts = (Mount(it.source, it.target, it.read_only) for it in binds)
    return replace(request, mounts=(*request.mounts, *mounts))


def equipped(settings: Settings, project: Project, service: StackService, spec: VmSpec) -> VmSpec:
    """The spec with the shares of its single files, and the disks of its volumes."""
    from ..storage.volumes import VolumeStore

    kind: ShareKind = next((it.kind for it in spec.all(Share)), "")
    more: list[AnyDevice] = [
        Share(linked_file(number, it), kind)
        for number, it in enumerate(service.mounts)
        if isinstance(it, Bind) and it.way == "link"
    ]
    with blamed_on(f"{service.place}: {service.name}"):
        if (count := len(more) + len(spec.mounts)) > MAX_MOUNTS:
            raise UsageError(f"{count} mounts are past the limit of {MAX_MOUNTS}.")
        _check_fit(service, spec)
    own = {rank for rank, it in volumes.ranks_of(project) if it is service}
    owned = (pair for pair in volumes.owners(project).items() if pair[1] in own)
    for index, (name, rank) in enumerate(owned, len(spec.all(Drive))):
        more.append(VolumeStore(settings).disk(name, index, rank))
    return replace(spec, devices=(*spec.devices, *more))


def _check_fit(service: StackService, spec: VmSpec) -> None:
    has_agent = isinstance(spec.boot, CloudInitBoot) or spec.all(SpareRoot)
    if not has_agent and (service.needs_furnishing or service.command or service.healthcheck.test):
        lack = "has no cloud-init" if spec.boot.has_init else "is a tiny of an earlier release"
        raise UsageError(f"its image {lack}, so it can have no command, healthcheck or mounts.")
    if service.read_only and spec.boot.has_init:
        raise UsageError("`read_only` cannot be honoured for a full VM.")
