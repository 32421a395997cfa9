"""When a job is ready, when it ends, and with what result. The first cause of an end stands."""

from signal import Signals
from typing import NamedTuple

from .definition import vm_name
from .errors import Cause
from .states import State, VmState


class Ending(NamedTuple):
    """Why a job ends, and what its result will be."""

    cause: Cause
    state: State | None  # None: completed or failed, by the status
    reason: str
    status: int | None = None  # None: that of the job's commands
    host: str = ""  # where it failed, if that is known


UNFINISHED_STATUS = 75  # EX_TEMPFAIL
CANCELLED = Ending(Cause.CANCELLED, State.CANCELLED, "it was cancelled")
TIMED_OUT = Ending(Cause.TIMED_OUT, State.TIMEOUT, "it reached its time limit")
CHECKPOINTED = Ending(Cause.CHECKPOINTED, None, "it was saved as a checkpoint", 0)


def saved_unfinished(reason: str) -> Ending:
    return Ending(Cause.CHECKPOINTED, State.CHECKPOINTED, reason, UNFINISHED_STATUS)


def imposed(reason: str, state: State = State.CANCELLED, cause: Cause = Cause.SCHEDULER) -> Ending:
    return Ending(cause, state, reason)


def signalled(number: int) -> Ending:
    reason = f"it received {Signals(number).name}"
    return Ending(Cause.SIGNALLED, State.CANCELLED, reason, 128 + number)


def failed(reason: str, cause: Cause, host: str = "") -> Ending:
    return Ending(cause, State.FAILED, reason, 125, host)


def finished(status: int | None = None) -> Ending:
    return Ending(Cause.FINISHED, None, "", status)


class Lifecycle:
    """The state machine of a job, as its launcher sees it."""

    def __init__(self, vm_count: int, command_count: int) -> None:
        self._vm_count = vm_count
        self._commands_left = command_count
        self._statuses: list[int] = []
        self._loss: Ending | None = None
        self._booted: set[int] = set()
        self.gone: set[int] = set()  # they have powered off by themselves, or failed
        self._faults: dict[int, Ending] = {}
        self._can_rewind = False  # it has a snapshot, and so a future without any VM that runs
        self.unusual: dict[int, VmState] = {}
        self.pending = False
        self.ready = False  # its VMs are
        self.awaits_services = False  # those of its Compose file
        self.ending: Ending | None = None

    @property
    def booted_count(self) -> int:
        return len(self._booted)

    @property
    def state(self) -> State:
        if self.ending:
            return State.ENDING
        if self.pending:
            return State.PENDING
        return State.RUNNING if self.ready and not self.awaits_services else State.STARTING

    def end(self, ending: Ending) -> None:
        self.ending = self.ending or ending

    def vm_changed(
        self,
        rank: int,
        state: VmState,
        reason: str = "",
        is_earlier: bool = False,
        cause: Cause = Cause.GUEST,
    ) -> None:
        """A state that `is_earlier` is that of a checkpoint or a snapshot, and ends nothing."""
        if self.ending:
            return
        self.unusual[rank] = state
        if state is VmState.RUNNING:
            del self.unusual[rank]
        if state is VmState.RUNNING or state.is_on_purpose or is_earlier:
            self._booted.add(rank)
            self.ready = len(self._booted) == self._vm_count
        if not state.is_off or state.is_on_purpose:
            self.gone.discard(rank)
            self._faults.pop(rank, None)
            return
        self.gone.add(rank)
        if is_earlier:
            return
        if state is VmState.FAILED or not self.ready:
            self._faults[rank] = failed(f"{vm_name(rank)} {reason}", cause)
        self._end_if_gone()

    def note_snapshots(self, count: int) -> None:
        self._can_rewind = bool(count)
        self._end_if_gone()

    def _end_if_gone(self) -> None:
        if not self.ready or (len(self.gone) == self._vm_count and not self._can_rewind):
            powered_off = Ending(Cause.POWERED_OFF, None, "its last VM powered off")
            self.end([*self._faults.values()][-1] if self._faults else powered_off)

    def command_ended(self, status: int, loss: Ending | None = None) -> None:
        """A `loss` says why the command has not run to its end."""
        self._statuses.append(status)
        self._commands_left -= 1
        self._loss = self._loss or loss
        if not self._commands_left:
            self.end(self._loss._replace(status=None) if self._loss else finished())

    def result(self) -> tuple[State, int, str]:
        """The final state, exit status and reason. Ask once the job is ending."""
        assert self.ending
        _, state, reason, status, _ = self.ending
        if status is None:
            # A job that was cut short never reports success, even if its command did.
            status = max(self._statuses, default=0) or (143 if state else 0)
        return state or (State.FAILED if status else State.COMPLETED), status, reason
