"""What a launcher tells its node agents: orders on their stdin, and calls on their connections.

What the agents write on their stdout is in `protocol/events.py`.
"""

from ..checkpoints.work import KeptAttempt, RankWork
from ..guest.command import Result
from ..jobs.record import Job
from ..model.hosts.placement import Endpoint, Run
from ..model.tasks.task import Options, Words
from ..protocol.calls import RankCall
from ..protocol.envelope import Message
from ..protocol.hosts import Hosts
from ..protocol.vm_calls import Reported
from ..vm.spec import SavedVm
from .plan import Plan


class Order(Message, frozen=True):
    """The first line on stdin."""

    job: Job
    placement: list[Run]
    plan: Plan
    ssh_secret: str  # empty if no VM has a disk
    time_limit: int | None
    hosts: Hosts


class Introductions(Message, frozen=True):
    """The second line, once every agent is listening."""

    endpoints: list[Endpoint]  # only those that take trunks, since every host gets this line


class StopRanks(Message, frozen=True):
    """A last line: the agent stays, and says how the VMs with drives have ended."""


class WarnRanks(Message, frozen=True):
    """Send this signal to the ranks' commands and tasks."""

    number: int
    is_for_script: bool = False  # and for nothing else


class RunVms(Message, frozen=True):
    """Every VM of the checkpoint has been loaded."""


class ReleaseServices(Message, frozen=True):
    """All that the services of those ranks depend on is there."""

    ranks: list[int]


class GoOn(Message, frozen=True):
    """The answer to `Terminated`, if that TERM was only a warning."""


LaterOrder = StopRanks | WarnRanks | RunVms | ReleaseServices | GoOn


class EndAgent(Message, frozen=True):
    """A note with the meaning of the end of stdin, which a stopped scheduler does not pass on."""


class MeasureVms(RankCall[float], frozen=True):
    """Check that such VMs can be saved. Say how many seconds this host would take to write them."""

    directory: str


# The steps of a checkpoint. Each is done on all hosts before the next.


class CheckVms(RankCall[list[str]], frozen=True):
    """Check that each VM can be saved, without disturbing it, and name what a restore loses."""

    directory: str
    goes_on: bool


class PrepareVms(RankCall[None], frozen=True):
    """Do all that can be done while they run."""


class HoldVms(RankCall[None], frozen=True):
    """Have their commands send nothing more, and deliver all that they have sent."""


class CaptureVms(RankCall[None], frozen=True):
    """Pause them, and take all that would change if they ran on."""


class ResumeVms(RankCall[None], frozen=True):
    """Let them run on."""


class WrittenVm(Message, frozen=True):
    vm: SavedVm
    work: RankWork


class WriteVms(RankCall[WrittenVm], frozen=True):
    """Write the rest, and make it all durable."""


class SealFiles(RankCall[None], frozen=True):
    """The launcher is about to commit, so the files are no longer the host's to remove."""


class EndCheckpoint(RankCall[str], frozen=True):
    """End the checkpoint, however far it has come, and say what went wrong in going on."""


class RetireVms(RankCall[None], frozen=True):
    pass


CheckpointSteps = (CheckVms | PrepareVms | HoldVms | CaptureVms | ResumeVms) | (
    WriteVms | SealFiles | EndCheckpoint | RetireVms
)


# The steps of a snapshot, and those of a rewind. Each is done on all hosts before the next.


class HoldForSnapshot(RankCall[list[str]], frozen=True):
    """Check, prepare and hold the VMs, as for a checkpoint. Name what a rewind loses."""


class CaptureSnapshot(RankCall[None], frozen=True):
    """Pause them, and copy their memory and their disks."""


class KeepSnapshot(RankCall[int], frozen=True):
    """Let them run on, and say how many bytes the snapshot takes."""

    number: int


class DropSnapshot(RankCall[None], frozen=True):
    """Delete it, however far it has come."""

    number: int


class ReserveForRewind(RankCall[None], frozen=True):
    """Make sure that nothing else has the VMs, and disturb none."""

    number: int


class StopForRewind(RankCall[None], frozen=True):
    name: str


class LoadSnapshot(RankCall[None], frozen=True):
    era: int  # it grows with each rewind, and keeps older frames from the new QEMUs


class RunRewound(RankCall[Reported], frozen=True):
    pass


class EndRewind(RankCall[None], frozen=True):
    """After a failure. VMs that have been stopped stay off."""


SnapshotSteps = (HoldForSnapshot | CaptureSnapshot | KeepSnapshot | DropSnapshot) | (
    ReserveForRewind | StopForRewind | LoadSnapshot | RunRewound | EndRewind
)


# The notes between the task queue and a host.


class AdoptTasks(Message, frozen=True):
    """Use this connection for tasks from now on, unless a later one has said so."""

    epoch: int


class StartTask(Message, frozen=True):
    run: int  # a number that is new with each attempt
    id: int
    words: Words
    shares: tuple[tuple[int, int], ...]  # ranks, each with the task's slots there
    attempt: int
    outputs: str  # the directory of its default output files
    is_again: bool  # those may exist already
    key: int  # of its options, which are sent only the first time
    heard: list[int]  # the runs whose ends the host need no longer keep
    options: Options | None = None
    forgets_options: bool = False
    kept: KeptAttempt | None = None  # if it runs already, in a restored VM
    index: int | None = None  # in its array


class StopTasks(Message, frozen=True):
    runs: list[int]


class Loss(Message, frozen=True):
    """The task's rank went away under it."""

    rank: int
    has_begun: bool
    is_out: bool  # the rank takes no more commands


class TaskEnded(Message, frozen=True):
    run: int
    result: Result
    started_at: float | None
    ended_at: float
    loss: Loss | None = None
    panicked_rank: int | None = None


class TaskInventory(Message, frozen=True):
    """The answer to `AdoptTasks`. An order that it does not mention will never be carried out."""

    running: list[int]
    ended: list[TaskEnded]
