"""What clients ask of a launcher about its VMs' power, their clocks and their snapshots."""

from dataclasses import dataclass
from enum import StrEnum

from .calls import News, RankCall
from .envelope import Call, Message


class Verb(StrEnum):
    KILL = "kill"
    SHUT_DOWN = "shutdown"
    START = "start"
    PAUSE = "pause"
    RESUME = "resume"


class Reported(Message, frozen=True):
    """How many changes of a rank's state its host has told of, on their own way."""

    rank: int
    count: int


class SwitchPower(RankCall[Reported], frozen=True):
    verb: Verb


class SkewClock(RankCall[None], frozen=True):
    offset: float  # seconds ahead of the host's


@dataclass(frozen=True, slots=True, kw_only=True)
class SnapshotInfo:
    """A snapshot, as `vclust snapshot list --json` has it."""

    name: str
    taken_at: float
    bytes: int  # that it takes in the scratch directories of all hosts


class TakeSnapshot(Call[SnapshotInfo, News], frozen=True):
    name: str


class DeleteSnapshot(Call[None, News], frozen=True):
    name: str


class ListSnapshots(Call[list[SnapshotInfo], News], frozen=True):
    pass


class Rewind(Call[None, News], frozen=True):
    name: str
    cancels_tasks: bool = False  # else it is refused while there are any


PowerCalls = SwitchPower | SkewClock
SnapshotCalls = TakeSnapshot | DeleteSnapshot | ListSnapshots | Rewind
