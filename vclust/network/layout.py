"""What the placement says about one network: where its VMs are, and a tree of their hosts."""

import socket

from ..guest.setup.network import mac
from ..model.hosts.placement import Placement
from ..model.stack.roster import Roster

BRANCHES = 8


class Layout:
    """The tree of the hosts that have a VM on one network. All hosts find the same.

    Hosts are known by their numbers in it, where 0 is the root.
    """

    def __init__(self, roster: Roster, placement: Placement, network: int) -> None:
        self.rank_of_mac: dict[bytes, int] = {}
        self.rank_of_address: dict[bytes, int] = {}
        self.host_of_rank: dict[int, int] = {}
        self.number_of_host: dict[str, int] = {}
        for rank, member in enumerate(roster.members):
            for card, link in enumerate(member.links):
                if link.number == network:
                    self.rank_of_mac[mac(rank, card)] = rank
                    self.rank_of_address[socket.inet_aton(link.address)] = rank
                    host, count = placement.host(rank), len(self.number_of_host)
                    self.host_of_rank[rank] = self.number_of_host.setdefault(host, count)
        self.hosts = list(self.number_of_host)

    def children(self, host: int) -> range:
        return range(BRANCHES * host + 1, min(BRANCHES * (host + 1) + 1, len(self.hosts)))

    def neighbours(self, host: int) -> list[int]:
        return [_parent(host), *self.children(host)] if host else [*self.children(host)]

    def next_hop(self, host: int, target: int) -> int:
        """The neighbour of `host` that is on the tree's path to another host."""
        while target > host:
            if _parent(target) == host:
                return target
            target = _parent(target)
        return _parent(host)


def _parent(host: int) -> int:
    return (host - 1) // BRANCHES
