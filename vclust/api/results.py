"""What the Python interface returns. Later releases may add fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    """How a command ended in one VM. `status` is what a shell would report."""

    vm: str
    outcome: str  # exited, signalled, timed-out, lost or not-started
    status: int
    reason: str
    cpu_time: float | None  # seconds
    peak_memory: int | None  # bytes
    stdout: bytes
    stderr: bytes

    @property
    def ok(self) -> bool:
        return self.status == 0

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo:
    """A job at one moment, as `vclust ps --json` describes it."""

    id: str
    name: str | None
    user: str
    state: str
    definition: str
    host: str
    vm_count: int
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    time_limit: int | None  # seconds
    exit_status: int | None
    reason: str
    cause: str | None
    backend: str
    tasks: Mapping[str, int] = field(hash=False)  # how many are in each state
    usage: Mapping[str, float] = field(hash=False)
    accounting: Mapping[str, float] = field(hash=False)

    @property
    def ok(self) -> bool:
        """Whether it has ended with status 0."""
        return self.exit_status == 0


@dataclass(frozen=True, slots=True, kw_only=True)
class VmInfo:
    rank: int
    name: str
    state: str
    template: str
    host: str
    cpus: int
    memory: int  # MiB
    cores: Sequence[int]  # the host's CPU numbers
    names: Sequence[str] = ()  # besides `name`, its host name first
    addresses: Mapping[str, str] = field(default_factory=dict, hash=False)  # by network


@dataclass(frozen=True, slots=True, kw_only=True)
class JobDetails(JobInfo):
    directory: str | None
    vms: Sequence[VmInfo] = field(hash=False)
