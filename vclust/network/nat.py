"""A VM's way out of its cluster: passt, or QEMU's user network where a template asks for that."""

import socket
import subprocess
from contextlib import suppress

from msgspec.structs import replace

from ..config.settings import Settings
from ..model.errors import UsageError
from ..model.report import Reporter
from ..system import spawn
from ..vm.devices import NatCard
from ..vm.spec import VmSpec

# The addresses are those of QEMU's user network. Nothing leads to the host's loopback.
_PASST = (
    "--foreground --quiet --ipv4-only --no-map-gw --tcp-ports none --udp-ports none "
    "--address 10.0.2.15 --netmask 24 --gateway 10.0.2.2 --dns-forward 10.0.2.3"
)


def with_nat(settings: Settings, spec: VmSpec, reporter: Reporter) -> VmSpec:
    """The spec with this host's kind of NAT. If passt cannot serve, it has no way out."""

    def connected(card: NatCard) -> NatCard:
        kind = card.wanted if settings.nat else ""
        if kind == "passt" and (obstacle := _passt_obstacle(card)):
            reporter.notice(f"{spec.name} has no way out of its cluster{obstacle}")
            kind = ""
        return replace(card, kind=kind or "closed")

    return spec.with_each(NatCard, connected)


def passt_command(fd: int) -> list[str]:
    return [spawn.find_program(None, ["passt"], "", ""), *_PASST.split(), "--fd", str(fd)]


def _passt_obstacle(card: NatCard) -> str:
    """The end of a sentence that says why passt cannot serve that card, or nothing."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        try:
            argv = passt_command(theirs.fileno())
        except UsageError:
            return (
                ", as passt is not installed. Install it, or put `nat: user` in the template, "
                "which opens the host's loopback to the guest"
            )
        child = spawn.start(argv, stderr=spawn.PIPE, fds=[theirs.fileno()])
    error_text = b"it did not end"
    with child:
        with suppress(subprocess.TimeoutExpired):
            error_text = child.communicate(timeout=10)[1]
        child.kill()
    if child.returncode:
        return f", as passt fails{spawn.excerpt(error_text, 2)}"
    if card.kind in ("user", "closed"):  # saved with QEMU's user network, which has its own state
        return (
            ": it was saved without passt. With `nat: user` in its template, it gets QEMU's user "
            "network"
        )
    return ""
