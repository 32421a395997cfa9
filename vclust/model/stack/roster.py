"""A cluster's VMs, with their names and addresses."""

from collections import Counter

from msgspec import Struct

from .project import Port


class Link(Struct, frozen=True):
    """A VM's card on one of the cluster's networks."""

    network: str
    number: int  # the network's, from 0
    address: str
    prefix: int = 16
    aliases: tuple[str, ...] = ()  # its names on this network alone


class Member(Struct, frozen=True):
    template: str  # in a stack, its service
    names: tuple[str, ...] = ()  # besides vmN, its host name first
    links: tuple[Link, ...] = ()
    ports: tuple[Port, ...] = ()  # that its Compose file publishes


class Roster(Struct, frozen=True):
    members: tuple[Member, ...] = ()  # by rank

    def labels(self) -> list[str]:
        """What to call each VM's service: its name, and its number if it has replicas."""
        counts, seen, found = Counter(it.template for it in self.members), Counter[str](), []
        for name in (it.template for it in self.members):
            seen[name] += 1
            found.append(f"{name}-{seen[name]}" if counts[name] > 1 else name)
        return found

    def ranks_by_name(self) -> dict[str, list[int]]:
        """The ranks that each template, host name and alias stands for."""
        found: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            aliases = (alias for link in member.links for alias in link.aliases)
            for name in dict.fromkeys((member.template, *member.names, *aliases)):
                found.setdefault(name, []).append(rank)
        return found
