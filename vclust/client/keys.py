"""A cluster's own keys in etcd, and its barriers."""

import math
import os

from ..jobs.record import Job
from ..model.errors import UsageError
from ..model.report import Reporter
from ..model.text import quoted
from ..model.units import MAX_SECONDS
from ..protocol import key_calls as calls
from ..protocol.key_calls import MAX_KEY_SIZE, MAX_VALUE_SIZE, KeyInfo
from .jobs import Jobs
from .launcher_calls import LauncherClient


class Keys:
    """The keys that a job's scripts share, from any host. They end with the job."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._ask = LauncherClient(jobs, job, Reporter()).ask
        self._vm_count = job.vm_count

    def get(self, key: str) -> KeyInfo | None:
        """Return the key, or None if it does not exist. An empty value is a value."""
        return self._ask(calls.GetKey(_checked(key)))

    def put(
        self,
        key: str,
        value: bytes | str = b"",
        *,
        ttl: float | None = None,
        if_absent: bool = False,
        if_revision: int | None = None,
    ) -> int | None:
        """Return the key's new revision, or None if the condition does not hold.

        With `ttl` the key goes after that many seconds, unless it is written again.
        """
        if if_absent and if_revision is not None:
            raise UsageError("a key is either absent or at a revision.", "Give one of them.")
        if not isinstance(value, bytes | str):
            raise UsageError(f"a value is bytes or text, not {type(value).__name__}.")
        if len(data := os.fsencode(value)) > MAX_VALUE_SIZE:
            raise UsageError("the value is past the limit of 1 MiB.", "Put it in a file.")
        revision = 0 if if_absent else _revision(if_revision)
        seconds = None if ttl is None else math.ceil(_seconds(ttl))
        return self._ask(calls.PutKey(_checked(key), data, seconds, revision))

    def delete(self, key: str, *, prefix: bool = False, if_revision: int | None = None) -> bool:
        """Delete the key, or all with that `prefix`. Return False if the condition fails."""
        if prefix and if_revision is not None:
            raise UsageError(
                "a revision is one key's, and a prefix means many.", "Give one of them."
            )
        return self._ask(calls.DeleteKey(_checked(key), bool(prefix), _revision(if_revision)))

    def list(self, prefix: str = "") -> list[KeyInfo]:
        """The keys that begin with `prefix`, in order."""
        return self._ask(calls.ListKeys(prefix and _checked(prefix)))

    def wait(self, key: str, timeout: float | None = None) -> KeyInfo:
        """Return the key once it exists. Raise TimeoutError."""
        if found := self._ask(calls.AwaitKey(_checked(key), timeout and _seconds(timeout))):
            return found
        raise TimeoutError(f"the key {quoted(key)} did not appear within {timeout:g} s.")

    def barrier(self, name: str, count: int | None = None, timeout: float | None = None) -> None:
        """Return once `count` callers wait here, by default one a VM. Raise TimeoutError."""
        count = self._vm_count if count is None else count
        if type(count) is not int or count < 1:
            raise UsageError(f"a barrier's count is a whole number from 1 on, not {count!r}.")
        arrived = self._ask(
            calls.MeetAtBarrier(_checked(name), count, timeout and _seconds(timeout))
        )
        if arrived < count:
            raise TimeoutError(f"{arrived} of {count} reached {quoted(name)} within {timeout:g} s.")


def _checked(key: object) -> str:
    if (
        not isinstance(key, str)
        or not key.isprintable()
        or not 0 < len(key.encode()) <= MAX_KEY_SIZE
    ):
        raise UsageError(
            f"{quoted(str(key))} is not a key.", f"Use 1 to {MAX_KEY_SIZE} bytes of printable text."
        )
    return key


def _revision(value: int | None) -> int | None:
    if value is not None and (type(value) is not int or not 0 <= value < 1 << 63):
        raise UsageError(
            f"{value!r} is not a revision.", "Take it from the key, as `get` gives it."
        )
    return value


def _seconds(value: float) -> float:
    if type(value) not in (int, float) or not 0 < value <= MAX_SECONDS:
        raise UsageError(f"a time is a number of seconds above zero, not {value!r}.")
    return value
