"""A VM's way out of its cluster: passt, or QEMU's user network where a template asks for that."""

import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ..config.settings import Settings
from ..guest.setup.network import NAT_ADDRESS, NAT_GATEWAY, NAT_PREFIX, NAT_RESOLVER
from ..model.errors import UsageError
from ..model.report import Reporter
from ..programs.catalogue import PASST
from ..programs.lookup import find_program
from ..system import spawn
from ..system.debug_log import ignored
from ..vm.devices import NatCard
from ..vm.qemu.binary import Qemu, find_qemu
from ..vm.spec import VmSpec

# Nothing leads to the host's loopback.
_PASST = (
    "--foreground --quiet --ipv4-only --no-map-gw --tcp-ports none --udp-ports none "
    f"--address {NAT_ADDRESS} --netmask {NAT_PREFIX} --gateway {NAT_GATEWAY} "
    f"--dns-forward {NAT_RESOLVER}"
)


def with_nat(settings: Settings, specs: Iterable[VmSpec], reporter: Reporter) -> list[VmSpec]:
    """The specs with this host's kind of NAT. Where that cannot serve, they have no way out."""
    shut_in: dict[str, set[str]] = {}  # their names, by the obstacle

    def connected(spec: VmSpec, card: NatCard) -> NatCard:
        if card.kind == "unplugged" and not card.wanted:
            return card
        qemu = find_qemu(settings, spec.qemu.program)
        if card.kind in ("user", "closed") and not qemu.has_user_network:
            raise UsageError(
                f"{spec.name} was saved with QEMU's user network (slirp), which {qemu.path} lacks.",
                "Set VCLUST_QEMU to another.",
            )
        if card.wanted and settings.nat:
            if not (obstacle := _obstacle(settings, card, qemu)):
                return replace(card, kind=card.wanted)
            shut_in.setdefault(obstacle, set()).add(spec.name)
        is_unplugged = card.kind == "unplugged" or not qemu.has_user_network
        return replace(card, kind="unplugged" if is_unplugged else "closed")

    found = [spec.with_each(NatCard, partial(connected, spec)) for spec in specs]
    for obstacle, names in shut_in.items():
        lack = "have no way out of their" if len(names) > 1 else "has no way out of its"
        reporter.notice(f"{', '.join(sorted(names))} {lack} cluster{obstacle}")
    return found


def resolver() -> str:
    """A guest's resolv.conf, with the host's search domains and options."""
    rows = []
    with ignored(OSError):
        rows = Path("/etc/resolv.conf").read_text(errors="replace").splitlines()
    kept = (row for row in rows if row.startswith(("search", "domain", "options")))
    return "".join(f"{row}\n" for row in (f"nameserver {NAT_RESOLVER}", *kept))


def passt_command(settings: Settings, fd: int) -> list[str]:
    return [find_program(settings, PASST), *_PASST.split(), "--fd", str(fd)]


def _obstacle(settings: Settings, card: NatCard, qemu: Qemu) -> str:
    """The end of a sentence that says why the card cannot have the NAT it wants, or nothing."""
    if card.kind == "unplugged":  # the guest has an address of its own, and no route
        return ": it was saved without NAT"
    if card.wanted == "user":
        lack = f", as {qemu.path} has no user network (slirp). Without `nat: user`, it gets passt"
        return "" if qemu.has_user_network else lack
    if obstacle := _passt_obstacle(settings, qemu):
        return f", as {obstacle}"
    if card.kind in ("user", "closed"):  # saved with QEMU's user network, which has its own state
        return (
            ": it was saved without passt. With `nat: user` in its template, it gets QEMU's user "
            "network"
        )
    return ""


def _passt_obstacle(settings: Settings, qemu: Qemu) -> str:
    """Why passt cannot run on this host, or nothing."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        try:
            argv = passt_command(settings, theirs.fileno())
        except UsageError:
            other_way = (
                ", or put `nat: user` in the template, which opens the host's loopback to the guest"
            )
            fix = "passt is not installed. Run `vclust doctor --fix`"
            return fix + other_way if qemu.has_user_network else fix
        child = spawn.start(argv, stderr=spawn.PIPE, fds=[theirs.fileno()])
    error_text = b"it did not end"
    with child:
        with suppress(subprocess.TimeoutExpired):
            error_text = child.communicate(timeout=max(10, settings.boot_timeout))[1]
        child.kill()
    if not child.returncode:
        return ""
    cause = "" if _has_default_route() else "this host has no default route, and "
    return f"{cause}passt fails{spawn.excerpt(error_text, 2)}"


def _has_default_route() -> bool:
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
    return any(fields[1] == fields[7] == "00000000" for fields in routes)  # destination and mask
