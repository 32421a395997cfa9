"""What clients ask of a launcher about the cluster's own keys in etcd."""

from dataclasses import dataclass

from .envelope import Call

MAX_KEY_SIZE = 1024
MAX_VALUE_SIZE = 1 << 20


@dataclass(frozen=True, slots=True)
class KeyInfo:
    """One of a cluster's keys. `revision` rises with each write, and is never given again."""

    key: str
    value: bytes
    revision: int


class GetKey(Call[KeyInfo | None, None], frozen=True):
    key: str


class ListKeys(Call[list[KeyInfo], None], frozen=True):
    prefix: str


class PutKey(Call[int | None, None], frozen=True):
    """The result is the new revision, or None if the key was not at `if_revision`."""

    key: str
    value: bytes
    ttl: int | None
    if_revision: int | None  # 0: it must not exist


class DeleteKey(Call[bool, None], frozen=True):
    """The result is False if the key was not at `if_revision`."""

    key: str
    is_prefix: bool
    if_revision: int | None


class AwaitKey(Call[KeyInfo | None, None], frozen=True):
    """The result is None if the time has run out."""

    key: str
    seconds: float | None


class MeetAtBarrier(Call[int, None], frozen=True):
    """The result is how many had arrived. That is less than `count` if the time has run out."""

    name: str
    count: int
    seconds: float | None


KeyCalls = GetKey | ListKeys | PutKey | DeleteKey | AwaitKey | MeetAtBarrier
