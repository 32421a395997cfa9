"""Every error that vclust reports."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class ErrorKind(StrEnum):
    """The class of an error, by which another process raises it again."""

    FAILED = "failed"
    USAGE = "usage"
    FINISHED = "finished"
    UNREACHABLE = "unreachable"
    BUSY = "busy"
    DENIED = "denied"


class Cause(StrEnum):
    """What has ended a job, or has made a call fail. Programs decide on this, never on a text."""

    FINISHED = "finished"
    CHECKPOINTED = "checkpointed"
    POWERED_OFF = "powered-off"
    CANCELLED = "cancelled"
    SIGNALLED = "signalled"
    TIMED_OUT = "timed-out"
    SCHEDULER = "scheduler"  # any other decision of its, such as preemption
    SCHEDULER_AWAY = "scheduler-away"
    HOST = "host"
    HELPER = "helper"
    CLIENT = "client"
    LAUNCHER = "launcher"
    NODE_AGENT = "node-agent"
    NODE_AGENT_TERMINATED = "node-agent-terminated"
    QEMU = "qemu"
    GUEST = "guest"
    SERVICE = "service"
    ETCD = "etcd"
    REGISTRY = "registry"
    NO_SPACE = "no-space"
    NAME_TAKEN = "name-taken"
    CORES_TAKEN = "cores-taken"
    UNFINISHED_TASKS = "unfinished-tasks"
    DRIVES = "drives"
    JOB_ENDING = "job-ending"
    VM_LOST = "vm-lost"
    TASK = "task"
    DEADLINE = "deadline"  # of a command's --timeout, and not the job's time limit
    BUG = "bug"
    OTHER = "other"


class VclustError(Exception):
    """vclust itself failed. The message says what went wrong, and the hint what to do next."""

    status = 125
    kind = ErrorKind.FAILED
    own_cause: Cause | None = None

    def __init__(self, message: str = "", hint: str = "", cause: Cause | None = None) -> None:
        super().__init__(f"{message} {hint}" if hint else message)
        self.message = message
        self.hint = hint
        self.own_cause = cause or self.own_cause

    @property
    def cause(self) -> Cause:
        """Its own, or else that of the error in whose place it was raised."""
        is_inherited = isinstance(self.__context__, VclustError | OSError)
        return self.own_cause or (cause_of(self.__context__) if is_inherited else Cause.OTHER)


class UsageError(VclustError):
    """The request or the configuration is wrong; nothing was started."""

    status = 2
    kind = ErrorKind.USAGE


class Finished(VclustError):
    """No failure: there is nothing more to do, as after a dry run."""

    status = 0
    kind = ErrorKind.FINISHED


class Unreachable(VclustError):
    """A service did not answer. That says nothing about any job."""

    kind = ErrorKind.UNREACHABLE


class SchedulerAway(Unreachable):
    own_cause = Cause.SCHEDULER_AWAY


class Busy(Unreachable):
    """It has as many clients as it can take."""

    kind = ErrorKind.BUSY


class Denied(VclustError):
    """A service answered, and refused. Trying again will not help."""

    kind = ErrorKind.DENIED


def cause_of(error: BaseException | None) -> Cause:
    if isinstance(error, OSError):
        return Cause.NO_SPACE if error.errno in (errno.ENOSPC, errno.EDQUOT) else Cause.OTHER
    return error.cause if isinstance(error, VclustError) else Cause.BUG


@contextmanager
def os_errors_as(kind: type[VclustError], failure: str, hint: str = "") -> Iterator[None]:
    """Raise an OSError of the block as `kind`, with a message such as "cannot read X: why"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}.", hint) from None


def closest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), sorted(known), 1)), None)


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    close = closest(word, choices := sorted(known))
    return f"Did you mean {close!r}?" if close else f"Choose from: {', '.join(choices)}."
