"""Keeps NetworkManager away from the cards that cloud-init has not described to it.

It would ask for DHCP on them, and take the agent's address away when nothing has answered.
"""

import os

from ..files import write
from ..programs import run

# Not in /run, since a clone's cards are as unknown after its reboot. The addresses are those of
# warm images alone, so the file does nothing if a saved image boots cold.
_SETTINGS = "/etc/NetworkManager/conf.d/90-vclust.conf"


def leave_alone(cards: dict[str, str]) -> None:
    """Do so now, and whenever it starts later. `cards` has their hardware addresses by name."""
    os.makedirs(os.path.dirname(_SETTINGS), exist_ok=True)
    matches = ",".join(f"mac:{address}" for address in cards.values())
    write(_SETTINGS, f"[device-vclust]\nmatch-device={matches}\nmanaged=0\n")
    if os.path.isdir("/run/NetworkManager/devices"):  # it has started before cloud-init
        for name in cards:
            run("nmcli", "device", "set", name, "managed", "no")
