"""What a cluster was doing when it was saved, so that a restore can take it up.

A manifest stores these structures, so fields are only ever added, with defaults.
"""

from msgspec import Struct

from ..guest.command import Result
from ..model.stack.startup import Phase
from ..protocol.calls import Service
from ..protocol.net_calls import NetFault


class KeptChannel(Struct, frozen=True, omit_defaults=True):
    """A command that its guest agent holds until a new client takes it up."""

    number: int = 0
    fed: int = 0  # the bytes of stdin that it has been given
    frames: tuple[tuple[int, bytes], ...] = ()  # that were still to go to it
    result: Result | None = None  # if it has ended


class KeptService(Struct, frozen=True):
    request: Service
    key: str
    started_at: float
    ended_at: float
    result: Result | None
    has_begun: bool  # it is past its init command
    is_stopped: bool
    log: str = ""  # a file of the checkpoint
    phase: Phase | None = None  # if it is the one that a Compose file gives its VM
    restarts: int = 0


class MpiPart(Struct, frozen=True):
    """A command that mpirun has asked for in one of its task's VMs."""

    number: str  # mpirun's own for it
    rank: int
    cores: int
    line: str
    key: str


class KeptMpi(Struct, frozen=True):
    directory: str  # its relay's. It is empty until mpirun has started
    unread: bytes
    parts: tuple[MpiPart, ...]
    result: Result | None
    relay_result: Result | None
    cpu_time: float
    peak_memory: int


class KeptOutput(Struct, frozen=True):
    """One of a running task's two streams."""

    kind: int
    path: str
    size: int | None  # of its file, if the task has one to itself
    unfinished: bytes = b""  # a line that is not yet in a shared file


class KeptAttempt(Struct, frozen=True):
    """A running task."""

    id: int
    key: str
    started_at: float | None
    verdict: Result | None  # why it was being stopped
    outputs: tuple[KeptOutput, ...]
    mpi: KeptMpi | None = None


class UsedFile(Struct, frozen=True, omit_defaults=True):
    """A file or directory of the host's that a process in a guest has open."""

    path: str  # in the guest
    sha256: str = ""  # of a program or a library


class RankWork(Struct, frozen=True, omit_defaults=True):
    channels: dict[str, KeptChannel] = {}  # by their keys
    services: tuple[KeptService, ...] = ()
    attempts: tuple[KeptAttempt, ...] = ()
    files: tuple[UsedFile, ...] = ()


class KeptLog(Struct, frozen=True):
    """A task log, from which its tasks are read again."""

    path: str  # relative, if it is in the checkpoint's directory
    is_default: bool
    size: int
    ids: list[tuple[int, int]]  # the spans of those tasks that the job lists
    copy: str = ""  # a file of the checkpoint


class KeptQueue(Struct, frozen=True):
    """The queue's logs, and what those do not say."""

    logs: tuple[KeptLog, ...]
    limit: int | None
    setbacks: list[tuple[int, int, int]]  # a task's id, with its failures and its losses
    # For hostfs: each environment of a submitter's, with the spans of the tasks that get it.
    environments: list[tuple[dict[str, str], list[tuple[int, int]]]]


class Script(Struct, frozen=True):
    interpreter: list[str]
    text: bytes
    key: str = ""  # of one that runs in a VM


class BatchWork(Struct, frozen=True):
    """What a batch job runs."""

    token: str = ""  # of its submission, and so the same at each start
    guest_script: Script | None = None
    host_script: Script | None = None
    command: tuple[str, ...] = ()
    directory: str = ""  # in which those two run, if it is not the job's own
    is_heir: bool = False  # it goes on with the files of the job whose checkpoint it restores

    @property
    def has_host_command(self) -> bool:
        return bool(self.command or self.host_script)


class Work(Struct, frozen=True):
    """All that a cluster was doing. A checkpoint of release 0.1.0 has none of this."""

    saved_at: float = 0
    job_dir: str = ""
    ranks: tuple[RankWork, ...] = ()
    queue: KeptQueue | None = None
    batch: BatchWork = BatchWork()
    outputs: tuple[tuple[str, int], ...] = ()  # the job's output files, with their sizes
    faults: tuple[NetFault, ...] = ()

    @property
    def files(self) -> list[str]:
        logs = (service.log for rank in self.ranks for service in rank.services)
        return [*logs, *(log.copy for log in (self.queue.logs if self.queue else ()))]
