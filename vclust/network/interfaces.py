"""This host's network interfaces."""

import socket
from fnmatch import fnmatchcase

from ..model.errors import VclustError
from ..model.text import quoted


def address_on(pattern: str) -> str:
    """The address of the first interface that is up and has that name, which may hold `*`."""
    import psutil

    states, cards = psutil.net_if_stats(), psutil.net_if_addrs()
    usable = [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in sorted(cards)
        for entry in cards[name]
        # An address with a scope is link-local, and means nothing on another host.
        if entry.family == family and "%" not in entry.address
        if (state := states.get(name.partition(":")[0])) and state.isup
    ]
    for name, address in usable:
        if fnmatchcase(name, pattern):
            return address
    raise VclustError(
        f"no interface {quoted(pattern)} is up with an address.",
        f"Set `interface` in config.yaml to one of: {', '.join(dict(usable))}",
    )
