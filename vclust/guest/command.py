"""What to run in a rank, and how it ended."""

from typing import Any, NamedTuple

from .wire import ProtocolError

EXITED = "exited"
SIGNALLED = "signalled"
TIMED_OUT = "timed-out"
NOT_STARTED = "not-started"
LOST = "lost"
CANCELLED = "cancelled"  # of tasks only, and never said by a guest
SKIPPED = "skipped"  # of a command for all VMs, in one that is off on purpose. Nor is this
CONSOLE = "vclust:console"  # as a command, it joins the VM's serial console
ATTACH = "vclust:attach"  # with `service NAME` or `task ID`, it joins that
GUEST_SCRIPT = "/dev/shm/vclust-script"  # a batch job's -b script in its VM; /tmp may be a mount
# A variable with a command's key, by which its processes are known. A restore takes it up again.
MARK = "VCLUST_COMMAND"
SCRIPT_KEY = "script-"  # begins the key of a -b script
UNATTENDED_SIZE = 24, 80  # of a terminal, until somebody attaches
_OUTCOMES = (EXITED, SIGNALLED, TIMED_OUT, NOT_STARTED, LOST)


class Command(NamedTuple):
    """An argument list and its surroundings.

    The `caller_` fields are its basic environment and its directory, on `host` ranks and in
    `hostfs`. For a container the node agent puts the image's there, and for other VMs none.

    A command with `cores` is contained: it has a cgroup of that weight where there are any, and
    all that it has started ends with it.
    """

    argv: list[str]
    env: dict[str, str]
    cwd: str | None = None
    user: str | None = None
    timeout: float | None = None
    terminal: tuple[int, int] | None = None  # rows, columns
    caller_env: dict[str, str] | None = None
    caller_cwd: str | None = None
    cores: int = 0
    is_merged: bool = False  # its stderr is its stdout
    has_input: bool = True
    cwd_variable: str = ""  # a variable to set to the directory that it starts in
    limits: list[tuple[str, int, int]] | None = None  # as in nofile, soft, hard
    groups: list[str] | None = None  # besides its user's own
    is_main: bool = False  # of a container: it alone gets the signal to stop, as process 1 would

    @property
    def key(self) -> str:
        """That of a script, a task or a service. Other commands have none."""
        return self.env.get(MARK, "")

    @classmethod
    def from_json(cls, value: Any) -> "Command":
        try:
            return cls(**{name: value[name] for name in cls._fields if name in value})
        except TypeError:
            raise ProtocolError("a command is malformed") from None


class Result(NamedTuple):
    """How a command ended. `status` is what a shell would report."""

    outcome: str
    status: int
    reason: str = ""
    cpu_time: float | None = None  # seconds
    peak_memory: int | None = None  # bytes, of its largest process

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Result":
        outcome, status, reason, cpu_time, peak_memory = map(value.get, cls._fields)
        if (
            outcome not in _OUTCOMES
            or type(status) is not int
            or not 0 <= status <= 255
            or not isinstance(reason, str)
            or not (cpu_time is None or (type(cpu_time) in (int, float) and 0 <= cpu_time < 1e15))
            or not (peak_memory is None or (type(peak_memory) is int and 0 <= peak_memory < 1e18))
        ):
            raise ProtocolError("a result is malformed")
        return cls(str(outcome), status, reason[:1000], cpu_time, peak_memory)

    @classmethod
    def lost(cls, reason: str) -> "Result":
        return cls(LOST, 125, reason)
