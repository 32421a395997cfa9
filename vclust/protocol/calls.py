"""What clients ask of a launcher, tasks aside. It passes each `RankCall` on to the node agents."""

from collections.abc import Callable
from dataclasses import dataclass

from ..guest.command import Command
from ..model.container import ContainerConfig
from ..model.measure import Measure
from ..model.report import Reporter
from .envelope import Call, Message, Notice, Result, Working

News = Working | Notice


class Forwarder(Reporter):
    """A reporter that sends what it is told to another process."""

    def __init__(self, send: Callable[[News], None]) -> None:
        self._send = send

    def notice(self, text: str) -> None:
        self._send(Notice(text))

    def progress(self, text: str | None) -> None:
        self._send(Working(text or ""))

    def measure(self, measure: Measure) -> None:
        self._send(Working(measure=measure))


class EndJob(Message, frozen=True):
    """A note that cancels the job. A stopped launcher hears it when it is continued."""


class FollowStart(Call[None, News], frozen=True):
    """It is answered when the cluster is ready. If the job ends first, so does the connection."""


class Saved(Message, frozen=True):
    """The checkpoint is whole. The client notes `Heard` before the job's end can signal it."""

    size: int  # bytes
    is_unfinished: bool = False  # it has a job's script or tasks, which are not done


class Heard(Message, frozen=True):
    pass


class Checkpoint(Call[None, News | Saved], frozen=True):
    """`witness` is a file of the client's in the directory, to prove that both see the same one."""

    witness: str
    is_new: bool  # the client has made the directory
    goes_on: bool
    is_inside: bool = False  # the client is a part of the job


class RankCall(Call[list[Result], News], frozen=True):
    """A call about some ranks. Its result is that of each host, in turn."""

    ranks: list[int]


class Reset(RankCall[None], frozen=True):
    pass


class SavedDisk(Message, frozen=True):
    layers: list[str]  # their files in the directory, from the base up
    size: int
    image: str  # that the VM was started from
    was_frozen: bool
    container: ContainerConfig | None = None


class SaveDisk(RankCall[SavedDisk], frozen=True):
    directory: str
    near: list[str]  # directories whose equal layers are linked, and not copied


class Service(Message, frozen=True):
    name: str
    command: Command
    tags: tuple[str, ...]
    init: str
    core_dumps: bool
    settle: float  # the seconds that it must run to count as started


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceInfo:
    """A service in one VM, as `vclust service list --json` has it."""

    name: str
    vm: str
    state: str  # running, stopped, or ended by itself; a Compose file's also waiting or restarting
    tags: list[str]
    command: list[str]
    pty: bool
    started_at: float
    ended_at: float | None
    outcome: str | None = None
    status: int | None = None
    reason: str | None = None
    cpu_time: float | None = None
    peak_memory: int | None = None
    health: str | None = None  # starting, healthy or unhealthy, if it has a healthcheck
    restarts: int = 0


class ServiceStart(Message, frozen=True):
    rank: int
    fault: str  # why it has not stayed up, or nothing
    service: ServiceInfo | None = None  # if it was run at all


class StartService(RankCall[ServiceStart], frozen=True):
    service: Service
    is_for_all: bool = False  # and so not for VMs that are off or paused on purpose


class ListServices(RankCall[ServiceInfo], frozen=True):
    """Those with any of the names, and all of the tags."""

    names: list[str]
    tags: list[str]


class StopServices(RankCall[ServiceInfo], frozen=True):
    names: list[str]
    tags: list[str]
    signal: int  # 0: the service's own
    grace: float | None  # None: the service's own


RankCalls = Reset | SaveDisk | StartService | ListServices | StopServices
