"""Gives a request's VMs their names, and their addresses on its networks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network

from ...guest.setup.network import address
from ..errors import UsageError
from ..request import Request
from .project import MAX_NETWORKS, Attachment, Network, StackService
from .roster import Link, Member, Roster

DEFAULT = "default"
_MAX_HOST_NAME = 64


def has_own_networks(request: Request) -> bool:
    """Whether it says which networks its VMs are on. Else each is on all that its hosts have."""
    return bool(request.stack) or any(template.networks for template in request.catalogue)


def roster_for(
    request: Request, host_names: Sequence[tuple[str, ...]] = (), host_networks: int = 1
) -> Roster:
    """`host_names` are each rank's, from its user-data. Raise UsageError if a subnet is full."""
    services = {it.name: it for it in request.stack.services} if request.stack else {}
    networks = {
        it.name: (number, it) for number, it in enumerate(_networks(request, host_networks))
    }
    fixed = {joined.address for it in services.values() for joined in it.networks}
    free = {name: _free_addresses(it, fixed) for name, (_, it) in networks.items()}
    everywhere = (DEFAULT,) if has_own_networks(request) else tuple(networks)
    members, seen = [], Counter[str]()

    def link(rank: int, joined: Attachment, aliases: tuple[str, ...] = ()) -> Link:
        number, network = networks[joined.network]
        aliases = tuple(dict.fromkeys((*aliases, *joined.aliases)))
        if not network.subnet:
            return Link(network.name, number, address(rank, number), 16, aliases)
        own, prefix = joined.address or next(free[network.name]), network.subnet.partition("/")[2]
        return Link(network.name, number, own, int(prefix), aliases)

    for rank, template in enumerate(request.templates()):
        names = host_names[rank] if host_names else ()
        if request.stack and (service := services.get(template.name)):
            seen[service.name] += 1
            names = _names(request.stack.name, service, seen[service.name], names)
            links = tuple(link(rank, it, (service.name,)) for it in service.networks)
            members.append(Member(service.name, names, links, service.ports))
        else:
            joined = (template.networks or everywhere) if template.is_vm else ()
            links = tuple(link(rank, Attachment(name)) for name in joined)
            members.append(Member(template.name, names, links))
    return Roster(tuple(members))


def _networks(request: Request, host_networks: int) -> Sequence[Network]:
    if request.stack:
        return request.stack.networks
    if not has_own_networks(request):
        return [Network(f"net{number}" if number else DEFAULT) for number in range(host_networks)]
    named = (name for it in request.catalogue if it.is_vm for name in it.networks or (DEFAULT,))
    names = sorted(dict.fromkeys(named), key=lambda name: name != DEFAULT)
    if len(names) > MAX_NETWORKS:
        raise UsageError(f"{len(names)} networks are past the limit of {MAX_NETWORKS}.")
    return [Network(name) for name in names]


def _free_addresses(network: Network, fixed: set[str]) -> Iterator[str]:
    hosts = map(str, IPv4Network(network.subnet).hosts())
    next(hosts)  # Docker has its gateway there
    yield from (it for it in hosts if it not in fixed)
    raise UsageError(
        f"{network.place}: the subnet {network.subnet} has too few addresses for its VMs."
    )


def _names(
    project: str, service: StackService, replica: int, from_user_data: tuple[str, ...]
) -> tuple[str, ...]:
    numbered = f"{service.name}-{replica}"
    default = service.name if service.replicas == 1 else numbered[-_MAX_HOST_NAME:]
    own = service.hostname or next(iter(from_user_data), default)
    full = service.domainname and f"{own}.{service.domainname}"
    names = own, full, *from_user_data, service.container_name or f"{project}-{numbered}", numbered
    return tuple(dict.fromkeys(filter(None, names)))
