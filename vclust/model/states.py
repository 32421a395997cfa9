"""The states of a job, and of its VMs."""

from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"  # waits for its resources
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"  # by the scheduler
    ENDING = "ending"
    STALE = "stale"  # only ever shown: not ended, but its heartbeat has lapsed
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    LOST = "lost"
    CHECKPOINTED = "checkpointed"  # saved with its work unfinished

    @property
    def ended(self) -> bool:
        return self not in _LIVE


_LIVE = (State.PENDING, State.STARTING, State.RUNNING, State.SUSPENDED, State.ENDING, State.STALE)


class VmState(StrEnum):
    BOOTING = "booting"
    RUNNING = "running"
    # In these four it takes no commands, and may yet come back.
    FROZEN = "frozen"  # its agent does not answer
    HALTED = "halted"
    PANICKED = "panicked"
    STOPPED = "stopped"  # by QEMU, after an error
    # In these four it has no QEMU, and keeps its disks for another start.
    OFF = "off"  # by itself
    FAILED = "failed"
    KILLED = "killed"
    SHUT_DOWN = "shut-down"
    PAUSED = "paused"

    @property
    def is_off(self) -> bool:
        return self in (VmState.OFF, VmState.FAILED, VmState.KILLED, VmState.SHUT_DOWN)

    @property
    def description(self) -> str:
        """What has happened to a VM that is off."""
        words = {"off": "powered off", "killed": "was killed", "shut-down": "was shut down"}
        return words.get(self, self.value)

    @property
    def is_on_purpose(self) -> bool:
        """Whether it does not run because its user has said so."""
        return self in (VmState.KILLED, VmState.SHUT_DOWN, VmState.PAUSED)

    @property
    def is_stalled(self) -> bool:
        return self in (VmState.FROZEN, VmState.HALTED, VmState.PANICKED, VmState.STOPPED)
