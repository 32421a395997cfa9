"""Network faults and captures: what clients ask of a launcher, and what that asks of its hosts."""

from ..model.net.fault import NetFault as NetFault
from .calls import RankCall
from .envelope import Call, Message


class AddFault(Call[NetFault, None], frozen=True):
    """It is answered once the fault holds on every host, with its number and its token."""

    fault: NetFault


class HealFaults(Call[None, None], frozen=True):
    """Those with the numbers, which must exist, or any with the token. With neither, all."""

    numbers: tuple[int, ...] = ()
    token: str = ""


class FaultsInForce(Message, frozen=True):
    faults: tuple[NetFault, ...]  # the oldest first
    hosts_behind: tuple[str, ...]  # they have not confirmed the last change


class ShowFaults(Call[FaultsInForce, None], frozen=True):
    pass


class OpenCapture(Call[None, int], frozen=True):
    """Capture until the caller leaves. The one update is the capture's number, once it is on."""

    ranks: tuple[int, ...]  # with none, all


class Captured(Message, frozen=True):
    """What one host has captured since it was last read. Times are microseconds since 1970."""

    runs: list[tuple[int, bytes]]  # each has a time, and frames with their lengths before them
    dropped: int  # frames for which there was no room
    until: int


class ReadCapture(Call[list[Captured], None], frozen=True):
    number: int


class CaptureOrder(Message, frozen=True):
    number: int
    ranks: tuple[int, ...]
    room: int  # bytes on each host


class SetNetwork(RankCall[None], frozen=True):
    """All that a host's switches are to do. One that is overtaken by a later version is ignored."""

    version: int
    faults: tuple[NetFault, ...]
    restarts: int  # when it changes, the random numbers begin anew
    captures: tuple[CaptureOrder, ...]


class TakeCaptured(RankCall[Captured], frozen=True):
    number: int


NetCalls = AddFault | HealFaults | ShowFaults | OpenCapture | ReadCapture
HostNetCalls = SetNetwork | TakeCaptured
