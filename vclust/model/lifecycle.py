"""When a job is ready, when it ends, and with what result. The first cause of an end stands."""

from signal import Signals
from typing import NamedTuple

from .definition import vm_name
from .states import State, VmState


class Ending(NamedTuple):
    state: State | None  # None: completed or failed, by the status
    reason: str
    status: int | None  # None: that of the job's commands


def cancelled() -> Ending:
    return Ending(State.CANCELLED, "it was cancelled", None)


def timed_out() -> Ending:
    return Ending(State.TIMEOUT, "it reached its time limit", None)


def signalled(number: int) -> Ending:
    return Ending(State.CANCELLED, f"it received {Signals(number).name}", 128 + number)


def failed(reason: str) -> Ending:
    return Ending(State.FAILED, reason, 125)


def checkpointed() -> Ending:
    return Ending(None, "it was saved as a checkpoint", 0)


def finished(status: int | None = None) -> Ending:
    return Ending(None, "", status)


class Lifecycle:
    def __init__(self, vm_count: int, command_count: int) -> None:
        self._vm_count = vm_count
        self._commands_left = command_count
        self._statuses: list[int] = []
        self._booted: set[int] = set()
        self._gone: set[int] = set()
        self._fault = ""
        self.unusual: dict[int, VmState] = {}
        self.pending = False
        self.ready = False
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
        return State.RUNNING if self.ready else State.STARTING

    def end(self, ending: Ending) -> None:
        self.ending = self.ending or ending

    def vm_changed(self, rank: int, state: VmState, reason: str = "") -> None:
        if self.ending or rank in self._gone:
            return
        if state is VmState.RUNNING:
            self.unusual.pop(rank, None)
            self._booted.add(rank)
            self.ready = len(self._booted) == self._vm_count
            return
        self.unusual[rank] = state
        if state is VmState.BOOTING or state.is_stalled:
            return
        self._gone.add(rank)
        if state is VmState.FAILED or not self.ready:
            self._fault = f"{vm_name(rank)} {reason}"
        if not self.ready or len(self._gone) == self._vm_count:
            powered_off = Ending(None, "its last VM powered off", None)
            self.end(failed(self._fault) if self._fault else powered_off)

    def command_ended(self, status: int) -> None:
        self._statuses.append(status)
        self._commands_left -= 1
        if not self._commands_left:
            self.end(finished())

    def result(self) -> tuple[State, int, str]:
        """The final state, exit status and reason. Ask once the job is ending."""
        assert self.ending
        state, reason, status = self.ending
        if status is None:
            # A job that was cut short never reports success, even if its command did.
            status = max(self._statuses, default=0) or (143 if state else 0)
        return state or (State.FAILED if status else State.COMPLETED), status, reason
