"""Network faults and captures: what clients ask of a launcher, and what that asks of its hosts."""

from msgspec import Struct

from .calls import RankCall
from .envelope import Call


class NetFault(Struct, frozen=True):
    """One fault of the network. Checkpoints store it."""


class ShowFaults(Call[list[NetFault], None], frozen=True):
    pass


class SetFaults(RankCall[None], frozen=True):
    faults: tuple[NetFault, ...]


NetCalls = ShowFaults
HostNetCalls = SetFaults
