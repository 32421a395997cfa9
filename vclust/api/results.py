"""What the Python interface returns. Later releases may add fields."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar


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
class TaskInfo:
    """A task, as `vclust task show --json` has it. Times are seconds since 1970."""

    id: int
    name: str
    state: str  # pending, running, succeeded, failed or cancelled
    command: str | list[str]
    outcome: str | None  # as a RunResult's, or cancelled; None until it has ended
    status: int | None
    reason: str | None
    cpu_time: float | None
    peak_memory: int | None
    vms: list[str]
    attempts: int
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    stdout: str  # a file of the host; a default one exists only if there was output
    stderr: str | None  # None if it is merged
    log: str

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceInfo:
    """A service in one VM, as `vclust service list --json` has it."""

    name: str
    vm: str
    state: str  # running, stopped, or ended by itself
    tags: list[str]
    command: list[str]
    started_at: float
    ended_at: float | None
    outcome: str | None
    status: int | None
    reason: str | None


T = TypeVar("T", TaskInfo, ServiceInfo)


def from_description(kind: type[T], description: dict[str, Any]) -> T:
    return kind(**{field.name: description[field.name] for field in fields(kind)})
