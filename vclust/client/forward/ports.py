"""Which ports are to be forwarded, and for whom."""

import os
import pwd
import re
from collections.abc import Iterable, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from msgspec import Struct

from ...guest.setup.network import address as address_of
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...jobs.vm_sets import parse_target
from ...model.definition import vm_name
from ...model.errors import UsageError
from ...model.report import Reporter
from ...model.text import quoted

LOCALHOST = "localhost"  # as an address to listen on: 127.0.0.1 and ::1
SCREEN = 0  # as a VM's port: its screen
_FORM = re.compile(r"(?:([0-9]{1,9}):)?([^:/]+):([0-9]{1,9})(?:/(tcp|udp))?", re.IGNORECASE)


class ForwardedPort(Struct, frozen=True):
    """A port of this host that leads to a port of a VM."""

    address: str  # where it listens
    port: int
    vm: str
    name: str  # the VM's, as it was asked for, or else its service's
    vm_port: int  # 0 for its screen
    protocol: str  # tcp or udp

    @property
    def local(self) -> str:
        """As in `localhost:8888`."""
        return (
            f"[{self.address}]:{self.port}"
            if ":" in self.address
            else f"{self.address}:{self.port}"
        )

    @property
    def remote(self) -> str:
        """As in `web:80` or `dns:53/udp`."""
        if self.vm_port == SCREEN:
            return f"{self.name}'s screen"
        return f"{self.name}:{self.vm_port}{'/udp' if self.protocol == 'udp' else ''}"


class Wanted(NamedTuple):
    rank: int
    port: ForwardedPort  # whose own port is 0 if any will do


class Access(NamedTuple):
    """Where ports listen, and whom they serve besides this user."""

    address: str = LOCALHOST
    uids: frozenset[int] = frozenset()
    is_public: bool = False

    def admits(self, uid: int) -> bool:
        return uid == os.geteuid() or uid in self.uids


def parse_access(address: str | None, users: Iterable[str], is_public: bool) -> Access:
    if address not in (None, LOCALHOST):
        try:
            parsed = ip_address(str(address))
        except ValueError:
            raise UsageError(
                f"{quoted(str(address))} is not an IP address.", "For all of them, write 0.0.0.0."
            ) from None
        if not parsed.is_loopback and not is_public:
            raise UsageError(
                f"other hosts can reach {parsed}, and nothing tells who their users are.",
                "To serve them all, add --public. For yourself alone, use `ssh -L` to this host.",
            )
        address = str(parsed)
    return Access(_listening_at(address or LOCALHOST), frozenset(map(_uid, users)), is_public)


def _listening_at(address: str) -> str:
    return LOCALHOST if address in ("127.0.0.1", "::1") else address


def _uid(user: str) -> int:
    try:
        return int(user) if re.fullmatch("[0-9]{1,10}", user) else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise UsageError(f"this host has no user {quoted(user)}.") from None


def parse_port(text: str) -> tuple[int, str, int, str]:
    """Split `[LOCAL:]VM:PORT[/udp]`."""
    if not (found := _FORM.fullmatch(text)):
        raise UsageError(
            f"{quoted(text)} is not [LOCAL:]VM:PORT.",
            "Write it as in vm0:8888, 8080:web:80 or dns:53/udp.",
        )
    local, target = int(found[1] or found[3]), int(found[3])
    if not 0 < target <= 65535 or local > 65535:
        raise UsageError(f"{quoted(text)} has a port that is not from 1 to 65535.")
    return local, found[2], target, (found[4] or "tcp").lower()


def chosen_ports(
    job: Job, texts: Sequence[str], access: Access, reporter: Reporter
) -> list[Wanted]:
    """The ports that the texts name, or with none those of the job's Compose file."""
    wanted = [] if texts else published_ports(job, access, reporter)
    for local, name, target, protocol in map(parse_port, dict.fromkeys(texts)):
        rank = parse_target(name, job)
        port = ForwardedPort(access.address, local, vm_name(rank), name, target, protocol)
        wanted.append(Wanted(rank, port))
    if not wanted:
        raise UsageError(
            f"job {job.label} has no Compose file that publishes a port.",
            "Name one, as in: vclust forward 8888:vm0:8888",
        )
    return wanted


def published_ports(job: Job, access: Access, reporter: Reporter) -> list[Wanted]:
    """A file can keep a port on loopback, but only the user can open it to others."""
    roster, wanted = JobDirectory.of(job).read_roster(), dict[Wanted, None]()
    ranks, unheeded = roster.ranks_by_name(), dict[str, None]()
    for rank, member in enumerate(roster.members):
        names = (it for it in (member.template, *member.names) if ranks[it] == [rank])
        name = next(names, vm_name(rank))
        for it in member.ports:
            address = _listening_at(it.host_ip) if _is_loopback(it.host_ip) else access.address
            if it.host_ip and not _is_loopback(it.host_ip) and not access.is_public:
                unheeded[it.host_ip] = None
            port = ForwardedPort(address, it.published, vm_name(rank), name, it.target, it.protocol)
            wanted[Wanted(rank, port)] = None
    for host_ip in unheeded:
        reporter.notice(
            f"the Compose file has ports on {host_ip}, but they listen on loopback. To open them "
            f"to everyone, run: vclust forward --public --address {host_ip}"
        )
    return list(wanted)


def _is_loopback(text: str) -> bool:
    try:
        return ip_address(text).is_loopback
    except ValueError:
        return False


def guest_addresses(job: Job, rank: int, is_for_owner: bool = True) -> list[str]:
    """The addresses at which a port is tried in a VM, in order.

    Servers often trust loopback, so other people's connections go there last.
    """
    member = JobDirectory.of(job).read_roster().members[rank]
    own = [link.address for link in member.links] or [address_of(rank)]
    if member.template == "host":  # which has none of its own
        own = []
    return ["127.0.0.1", *own, "::1"] if is_for_owner else [*own, "127.0.0.1", "::1"]
