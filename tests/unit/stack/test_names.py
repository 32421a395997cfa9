"""Names, addresses and sets of VMs."""

from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given, strategies as st

from vclust.jobs.vm_sets import ranks_in
from vclust.model.definition import BUILT_IN
from vclust.model.errors import UsageError
from vclust.model.request import Request
from vclust.model.stack.hosts import HostsFiles
from vclust.model.stack.project import Attachment, Network, Project, StackService
from vclust.model.stack.wiring import roster_for

NETWORKS = Network("a"), Network("b", subnet="172.20.0.0/24"), Network("c")


def request_of(services, networks=NETWORKS):
    catalogue = tuple(BUILT_IN["tiny"]._replace(name=it.name) for it in services)
    definition = ",".join(f"{it.name}:{it.replicas}" for it in services)
    return Request(definition, catalogue=catalogue, stack=Project("p", (*services,), networks))


def resolved(text):
    found = {}
    for address, *names in map(str.split, text.splitlines()):
        for name in names:
            found.setdefault(name, []).append(address)
    return found


@given(
    st.lists(st.tuples(st.sets(st.sampled_from("abc")), st.integers(1, 3)), min_size=1, max_size=5)
)
def test_a_name_resolves_just_where_a_network_is_shared(shapes):
    services = [
        StackService(
            f"s{n}",
            replicas=count,
            networks=(*(Attachment(it, (f"s{n}{it}",)) for it in sorted(on)),),
        )
        for n, (on, count) in enumerate(shapes)
    ]
    roster = roster_for(request_of(services))
    addresses = [link.address for member in roster.members for link in member.links]
    assert len(set(addresses)) == len(addresses)
    for rank, viewer in enumerate(roster.members):
        names = resolved(HostsFiles(roster).text(rank))
        assert viewer.names[0] in names
        for other_rank, other in enumerate(roster.members):
            shared = [it for it in other.links if it.network in {n.network for n in viewer.links}]
            if shared:
                assert names[f"vm{other_rank}"] == names[other.names[0]] == [shared[0].address]
                assert shared[0].address in names[other.template]
            else:
                assert (f"vm{other_rank}" in names) == (rank == other_rank)
            for link in other.links:
                assert (other.template + link.network in names) == (link in shared)
                subnet = {"a": "10.200.0.0/16", "b": "172.20.0.0/24", "c": "10.202.0.0/16"}
                assert ip_address(link.address) in ip_network(subnet[link.network])


def test_a_fixed_address_is_given_to_no_other_and_a_full_subnet_is_refused():
    small = (Network("n", subnet="172.20.0.0/29", place="f:9"),)
    fixed = StackService("fixed", networks=(Attachment("n", address="172.20.0.2"),))

    def addresses(count):
        free = StackService("free", replicas=count, networks=(Attachment("n"),))
        return [
            it.links[0].address[-1] for it in roster_for(request_of([free, fixed], small)).members
        ]

    assert addresses(4) == [*"34562"]
    with pytest.raises(UsageError, match=r"f:9: the subnet .* too few addresses"):
        addresses(5)


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("web", [0, 1, 2]),
        ("web-[1-2],db", [0, 1, 3]),
        ("w*!web-2", [0, 2]),
        ("*&vm[2-3]", [2, 3]),
        ("store.lan", [3]),
        ("p-web-?", [0, 1, 2]),
    ],
)
def test_sets_take_names_and_patterns(text, ranks):
    db = StackService("db", networks=(Attachment("a", ("store.lan",)),))
    roster = roster_for(request_of([StackService("web", replicas=3), db]))
    assert ranks_in(text, 4, roster.ranks_by_name) == ranks
    with pytest.raises(UsageError, match="no VM 'dv'"):
        ranks_in(f"{text}!dv", 4, roster.ranks_by_name)


def test_a_container_name_and_a_host_name_resolve_on_other_vms():
    on = (Attachment("a"),)
    db = StackService("db", container_name="shop_db", hostname="store", networks=on)
    roster = roster_for(request_of([db, StackService("app", networks=on)]))
    names = resolved(HostsFiles(roster).text(1))
    assert names["shop_db"] == names["store"] == names["db"] == ["10.200.0.1"]
