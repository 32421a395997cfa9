"""The faults of a cluster's network, which its launcher holds and all hosts enforce."""

from typing import TYPE_CHECKING

from ...protocol.net_calls import NetCalls, NetFault
from ...protocol.peer import SendUpdate

if TYPE_CHECKING:
    from ..launcher import Launcher


class NetFaults:
    def __init__(self, launcher: "Launcher") -> None:
        self._launcher = launcher
        self.faults: tuple[NetFault, ...] = ()  # those in force

    async def answer(self, call: NetCalls, send_update: SendUpdate) -> object:
        return [*self.faults]

    async def put_back(self, faults: tuple[NetFault, ...]) -> None:
        """Make those the faults in force on every host, with their random numbers begun anew."""
        self.faults = faults
