"""The record of one job."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..model.states import State, VmState

RETENTION_SECONDS = 7 * 86400


class Job(Struct, frozen=True):
    id: str
    name: str | None
    user: str
    host: str
    definition: str
    vm_count: int
    cluster: str  # a UUID
    local_dir: str  # its launcher's host-local directory; empty if known only from etcd
    submitted_at: float
    time_limit: int | None = None
    state: State = State.STARTING
    started_at: float | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    reason: str = ""
    # Only the VMs that are not as the job's state implies, by rank as a string.
    vm_states: Mapping[str, str] = {}
    backend: str = "local"
    job_dir: str = ""  # under a scheduler, whose hosts share it
    scheduler: Mapping[str, Any] = {}  # the backend's own notes
    # How many tasks are in each state.
    tasks: Mapping[str, int] = {}
    # What an ended job has used, as vclust has measured it and as its scheduler has, if known.
    usage: Mapping[str, float] = {}
    accounting: Mapping[str, float] = {}

    @property
    def order(self) -> tuple[list[int], float]:
        """A key to sort by: the numbers in the id, then the time."""
        numbers = self.id.partition("@")[0].split("_")
        return [int(number) for number in numbers if number.isdecimal()], self.submitted_at

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})" if self.name else self.id

    @property
    def end_message(self) -> str:
        return f"job {self.label} has ended: {self.reason or f'status {self.exit_status}'}"

    def vm_state(self, rank: int) -> VmState:
        known = self.vm_states.get(str(rank))
        if self.state.ended:
            return VmState.FAILED if known == VmState.FAILED else VmState.OFF
        return VmState(known or (VmState.RUNNING if self.started_at else VmState.BOOTING))

    def as_lost(self, when: float | None) -> "Job":
        reason = "its launcher was killed, or its host went down"
        return replace(self, state=State.LOST, exit_status=125, ended_at=when, reason=reason)

    def as_failed(self, reason: str) -> "Job":
        return replace(self, state=State.FAILED, exit_status=125, reason=reason)

    def as_cancelled(self, reason: str = "it was cancelled") -> "Job":
        return replace(self, state=State.CANCELLED, exit_status=143, reason=reason)
