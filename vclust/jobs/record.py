"""The record of one job."""

import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..model.errors import Cause, VclustError, cause_of
from ..model.report import describe
from ..model.states import State, VmState

RETENTION_SECONDS = 7 * 86400
LAUNCHERS = "clusters"  # in a host's local directory


class SchedulerNotes(Struct, frozen=True, omit_defaults=True):
    """What a backend notes of the scheduler's job that a cluster is in."""

    cluster: str = ""  # the scheduler's; every job that has a scheduler has one
    submission: str = ""  # of a batch job: the directory with its request
    is_borrowed: bool = False  # vclust did not make the allocation
    launcher_host: str = ""
    cell: str = ""  # to which it was submitted: a Grid Engine's cell, or a Slurm's controller
    # Under Slurm.
    is_array: bool = False  # and not one of its tasks
    number: str = ""  # the id of an array's task as a job of its own
    restarts: int = 0
    submit_time: int = 0  # by Slurm's clock. It tells the job from another that has its id
    is_sized: bool = False  # vclust has chosen its memory option
    warning: int = 0  # the signal of its --signal, which its launcher sends
    warns_script: bool = False  # and not its steps
    # Of a job with --ckpt.
    saves: bool = False
    is_restarting: bool = False  # this start is over, and its launcher asks for the next
    first_id: str = ""  # if it was submitted in the place of a requeue: the id that the user got
    earlier_starts: int = 0  # under other ids
    successor: str = ""  # the job that was submitted in its place
    is_held: bool = False  # Slurm still runs it, though its cluster is long over. Never stored
    # Under DRMAA.
    native_id: str = ""  # the scheduler's own
    contact: str = ""  # of the session that submitted it
    address: str = ""  # where its launcher listens for as long as it lives
    port: int = 0


class Job(Struct, frozen=True):
    id: str
    name: str | None
    user: str
    host: str
    definition: str
    vm_count: int
    cluster: str  # a UUID
    local_dir: str  # vclust's host-local directory where its launcher runs
    submitted_at: float
    time_limit: int | None = None
    state: State = State.STARTING
    started_at: float | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    reason: str = ""
    cause: Cause | None = None  # of its end
    # Only the VMs that are not as the job's state implies, by rank as a string.
    vm_states: Mapping[str, str] = {}
    backend: str = "local"
    job_dir: str = ""  # etcd does not tell it
    has_own_etcd: bool = False  # a local job that began while the site's etcd was full
    is_build: bool = False  # it runs the steps of `image build`
    scheduler: SchedulerNotes = SchedulerNotes()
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
    def short_definition(self) -> str:
        """Its definition as the setup helper takes it."""
        return "".join(self.definition.split())[:1000]

    @property
    def end_message(self) -> str:
        return f"job {self.label} has ended: {self.reason or f'status {self.exit_status}'}"

    @property
    def holding_message(self) -> str:
        if not self.scheduler.is_held:
            return ""
        return (
            f"job {self.label} has ended, and Slurm still holds its nodes. Unless an epilog is "
            f"running, free them with: vclust cancel {self.id}"
        )

    @property
    def has_directory(self) -> bool:
        """Whether it is on record here. Another user's job is known only from etcd."""
        return bool(self.job_dir)

    @property
    def is_scheduled(self) -> bool:
        """Whether a scheduler gives it its hosts, and its id."""
        return bool(self.scheduler.cluster)

    @property
    def launcher_dir(self) -> Path:
        return Path(self.local_dir, LAUNCHERS, self.cluster)

    @property
    def placed_host(self) -> str | None:
        """Its first host, unless a scheduler has yet to choose that."""
        return None if self.is_scheduled and self.state is State.PENDING else self.host

    @property
    def timed_from(self) -> float | None:
        """When its elapsed time began. The time in a scheduler's queue does not count."""
        return self.started_at if self.is_scheduled else self.submitted_at

    def noting(self, **notes: str | int) -> "Job":
        """A copy with these fields of its `SchedulerNotes` changed."""
        return replace(self, scheduler=replace(self.scheduler, **notes))

    def vm_state(self, rank: int) -> VmState:
        known = self.vm_states.get(str(rank))
        if self.state.ended:
            return VmState.FAILED if known == VmState.FAILED else VmState.OFF
        return VmState(known or (VmState.RUNNING if self.started_at else VmState.BOOTING))

    def as_lost(self, when: float | None) -> "Job":
        reason = "its launcher was killed, or its host went down"
        job = self.as_failed(reason, Cause.LAUNCHER)
        return replace(job, state=State.LOST, ended_at=when)

    def as_failed(self, reason: str, cause: Cause) -> "Job":
        return replace(self, state=State.FAILED, exit_status=125, reason=reason, cause=cause)

    def as_failed_by(self, error: BaseException) -> "Job":
        """A copy that has ended now, by that error."""
        reason = describe(error) if isinstance(error, VclustError | OSError) else str(error)
        return replace(self.as_failed(reason, cause_of(error)), ended_at=time.time())

    def as_cancelled(self, reason: str = "it was cancelled") -> "Job":
        job = self.as_failed(reason, Cause.CANCELLED)
        return replace(job, state=State.CANCELLED, exit_status=143)
