"""What node agents tell their launcher on their stdout, which a scheduler merges and carries."""

import os
from collections.abc import Iterator
from typing import Any

from ..model.errors import Cause
from ..model.hosts.placement import Endpoint
from ..model.stack.startup import Phase
from ..model.states import VmState
from ..system import codec
from ..system.debug_log import ignored
from .envelope import Message, Notice, Working, line

# srun merges its tasks' output by lines, but only by those of up to 1,024 bytes.
_MAX_LINE = 1000
_PIECE = 400  # escaping can double it


class Started(Message, frozen=True):
    """The agent runs, and waits for its order."""

    host: str


class Listening(Message, frozen=True):
    """The agent takes connections, and waits to learn where the others do."""

    endpoint: Endpoint
    cores: tuple[tuple[int, ...], ...]  # the CPUs of each of its ranks
    shares_cores: bool = False
    site_networks: int = 0


class Linked(Message, frozen=True):
    """The agent's switches have their place in the trees that join all hosts."""

    host: str


class Loaded(Message, frozen=True):
    """A restored VM is ready to run, and waits until all are."""

    rank: int


class Vanished(Message, frozen=True):
    """A file that a restored VM has open on a mount is no longer there."""

    rank: int
    path: str


class VmChanged(Message, frozen=True):
    rank: int
    state: VmState
    reason: str = ""
    last_words: str = ""  # from the console of a stalled guest
    count: int = 0  # of the rank's changes so far
    is_earlier: bool = False  # it was so in the checkpoint or the snapshot
    cause: Cause = Cause.GUEST  # if it has failed


class VmCrashed(Message, frozen=True):
    """A guest's kernel has panicked. It reboots by itself, unless that is to end the job."""

    rank: int
    reason: str
    last_words: str
    is_fatal: bool = False


class ServiceChanged(Message, frozen=True):
    """The service that a Compose file gives the rank has come to that phase."""

    rank: int
    phase: Phase
    status: int = 0  # of its last run
    reason: str = ""
    last_words: str = ""  # from its log and its healthcheck
    is_earlier: bool = False  # it was so when the restored VM was saved
    is_lasting: bool = False  # it has been failing for the whole boot timeout


class DrivesClosed(Message, frozen=True):
    rank: int
    fault: str  # why they may lack data, or nothing


class Signalled(Message, frozen=True):
    """The scheduler has sent the agent a signal that is meant for the job's commands."""

    host: str
    number: int


class Terminated(Message, frozen=True):
    """The agent has got TERM, and will end unless it hears that the job goes on."""


class TimeIsUp(Message, frozen=True):
    """The time limit has passed, and the launcher has not acted on it."""


class Failed(Message, frozen=True):
    """An agent has ended, or cannot start."""

    reason: str
    cause: Cause = Cause.NODE_AGENT


class Piece(Message, frozen=True):
    """A part of an event that is too long for one line."""

    of: str
    text: str


Event = (
    Started
    | Listening
    | Linked
    | Loaded
    | Vanished
    | VmChanged
    | VmCrashed
    | ServiceChanged
    | DrivesClosed
    | Signalled
    | Terminated
    | TimeIsUp
    | Failed
    | Notice
    | Working
)
_LINE: Any = Event | Piece


def tell(event: Event) -> None:
    with ignored(OSError):
        for text in encode(event):
            os.write(1, text)


def encode(event: Event) -> Iterator[bytes]:
    if len(whole := line(event)) <= _MAX_LINE:
        yield whole
        return
    text, name = whole.decode(), os.urandom(8).hex()
    for start in range(0, len(text), _PIECE):
        yield line(Piece(name, text[start : start + _PIECE]))


class EventReader:
    def __init__(self) -> None:
        self._unfinished: dict[str, str] = {}

    def feed(self, text: bytes) -> Event | None:
        """Return an event once it is whole. Raise ValueError if the line is not from an agent."""
        event: Event | Piece = codec.decode(text, _LINE)
        if not isinstance(event, Piece):
            return event
        so_far = self._unfinished.pop(event.of, "") + event.text
        if so_far.endswith("\n"):
            return self.feed(so_far.encode())
        self._unfinished[event.of] = so_far
        return None
