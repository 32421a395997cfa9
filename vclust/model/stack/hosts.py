"""What each VM has in its /etc/hosts: itself, and the VMs with which it shares a network."""

from ..definition import vm_name
from .project import StackService
from .roster import Member, Roster


class HostsFiles:
    def __init__(self, roster: Roster) -> None:
        self._members = roster.members
        self._rows: dict[object, dict[int, str]] = {}  # VMs that are alike see the same

    def text(self, rank: int, service: StackService | None = None) -> str:
        member = self._members[rank]
        links, extra = (service.links, service.extra_hosts) if service else ((), ())
        view = tuple(it.number for it in member.links), member.names, links
        if view not in self._rows:
            self._rows[view] = self._rows_for(member, links)
        # The first name is what `hostname -f` says.
        own = *sorted(member.names, key=lambda name: "." not in name), vm_name(rank)
        rows = [f"{address} {name}\n" for name, address in extra]
        rows += [_row(it.address, *own, *it.aliases) for it in member.links[:1]]
        rows += [] if member.links else [_row("127.0.1.1", *own)]
        rows += [
            _row(it.address, *others)
            for it in member.links[1:]
            if (others := [name for name in it.aliases if name not in member.links[0].aliases])
        ]
        return "".join([*rows, *(row for at, row in self._rows[view].items() if at != rank)])

    def _rows_for(self, viewer: Member, links: tuple[tuple[str, str], ...]) -> dict[int, str]:
        """A host name that several VMs have stands for the viewer, or else for the first."""
        rows, taken, numbers = {}, set(viewer.names), {it.number for it in viewer.links}
        for rank, member in enumerate(self._members):
            if shared := [it for it in member.links if it.number in numbers]:
                names = [name for name in member.names if name not in taken]
                taken.update(names)
                names += (alias for it in shared for alias in it.aliases)
                names += (alias for service, alias in links if service == member.template)
                rows[rank] = _row(shared[0].address, vm_name(rank), *names)
        return rows


def _row(address: str, *names: str) -> str:
    return f"{address} {' '.join(dict.fromkeys(names))}\n"
