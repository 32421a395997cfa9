"""What the Python interface returns. Later releases may add fields."""

from dataclasses import dataclass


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
