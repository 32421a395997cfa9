"""The values of vclust's keys in etcd. Each is a JSON object with the number of its format."""

import re
import time
from collections.abc import Container
from contextlib import suppress
from typing import Annotated, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, to_builtins

from ..model.errors import VclustError
from ..model.hosts.cores import Claim
from ..system import codec
from . import keys

T = TypeVar("T")
FORMAT = 1
MAX_REASON = 300
MAX_VM_STATES = 1000
_MAX_STATUS_SIZE = 64 << 10
_FIRST_BEAT_SECONDS = 60
_Moment = Annotated[float, Meta(ge=0, lt=1e11)]
_Word = Annotated[str, Meta(pattern=r"\A[a-z0-9]{1,16}\Z")]


class Identity(Struct, frozen=True):
    """The facts of a job that root vouches for."""

    id: str
    name: str | None
    user: str
    host: str
    definition: str
    vm_count: int
    cluster: str
    submitted_at: float
    time_limit: int | None = None


class Result(Struct, frozen=True):
    """How a job has ended, or where it stands. All users read it, so it has no console output."""

    state: _Word = "starting"
    exit_status: Annotated[int, Meta(ge=0, le=255)] | None = None
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""
    started_at: _Moment | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("completed", "failed", "cancelled", "timeout", "lost", "checkpointed")


class Status(Result, frozen=True):
    """All that a job's owner says of it."""

    ended_at: _Moment | None = None
    vm_states: Annotated[dict[_Word, _Word], Meta(max_length=MAX_VM_STATES)] = {}
    tasks: dict[_Word, int] | UnsetType = UNSET


class HeldCores(Struct):
    cores: tuple[int, ...] = ()
    pinned: bool = False


class Compaction(Struct):
    time: float


def fields_of(*parts: Struct) -> dict[str, object]:
    return {name: value for part in parts for name, value in to_builtins(part).items()}


def encode(*parts: Struct) -> bytes:
    return codec.encode({"format": FORMAT} | fields_of(*parts))


def decode(value: bytes, kind: type[T]) -> T | None:
    """Read a value. Return None if it is not of that type and this format."""
    with suppress(ValueError):
        fields = codec.decode(value, dict)
        return codec.convert(fields, kind) if fields.get("format") == FORMAT else None
    return None


def require(value: bytes, kind: type[T]) -> T:
    """Decode a value that only root writes."""
    if (found := decode(value, kind)) is None:
        raise VclustError("etcd holds a value that this release of vclust cannot read.")
    return found


def status_from(value: bytes) -> Status:
    """Read a status. Its owner can write anything there, and one that is unsound says nothing."""
    return (decode(value, Status) if len(value) <= _MAX_STATUS_SIZE else None) or Status()


def claim_from(key: str, value: bytes) -> Claim:
    kind, job_id = key.split("/")[-2:]
    if not re.fullmatch(r"[0-9]{1,19}", job_id):
        raise VclustError(f"etcd has a key that vclust did not write: {key[:200]!r}.")
    held = decode(value, HeldCores) or HeldCores()
    return Claim(job_id, kind, held.cores, held.pinned)


def is_stale(job: Identity, present: Container[str]) -> bool:
    """Whether a job's heartbeat has lapsed or is overdue, going by the keys that are present."""
    is_new = time.time() - job.submitted_at <= _FIRST_BEAT_SECONDS
    is_due = not is_new or keys.status(job.user, job.id) in present
    return is_due and keys.heartbeat(job.user, job.id) not in present
